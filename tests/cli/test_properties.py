"""The command end to end, on generated graphs, tables and specs."""

import json

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synergy_cli.methods.base import BinaryMethod
from synergy_cli.methods.registry import METHODS
from synergy_cli.spec.schema import Spec
from tests.support import brute_force, models
from tests.support.command import synergy

BINARY_METHODS = [name for name, method in METHODS.items() if isinstance(method, BinaryMethod)]
NAMES = ["a", "b c", "=d"]
STRINGS = [
    *NAMES,
    *METHODS,
    "",
    "all",
    "zeros",
    "mean",
    "median",
    "predicted",
    "margin",
    "output",
    "y",
    "*",
    "-",
    "1/2",
    "0:1",
    "9:",
    "exact",
    "tree",
    "sampled",
    "path",
    "graph",
    "finite-difference",
    "json",
    "table",
    "shapiq",
    "parquet",
    "jsonl",
]
SCALARS = st.sampled_from([*STRINGS, -1, 0, 1, 2, 3, 40, 10**30, 0.5, 1e-30, 1e300, True, None])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from([*NAMES, "size", "max_abs", "involving", "data", "columns"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)
# These name a server or files to write.
KEYS = st.sampled_from([key for key in Spec.model_fields if key not in ("scheduler", "out", "junit", "markdown")])
FIELDS = st.sampled_from(
    ["0", "1", "-2.5", "1,5", "1e40", "inf", "", " ", "NA", "x", '"', '"3"', "'", "\x00", "é", *NAMES]
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generated")
    models.save_model(
        models.build_network(models.draw_layers([3, 4, 2]), "Relu", "Softmax", names=NAMES), directory / "m.onnx"
    )
    return directory


def assert_documented_exit_code(directory, keys, stdin=""):
    spec = {"model": "m.onnx", "inputs": [[1, 2, 3], [0, -1, 1]], "baseline": "zeros"} | keys
    (directory / "spec.yaml").write_text(json.dumps(spec))
    result = synergy("run", directory / "spec.yaml", stdin=stdin)
    assert result.code in (0, 1, 2, 3)
    assert result.code != 2 or "Error: " in result.err or "Check error" in result.err


@settings(max_examples=settings().max_examples * 8)
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=2))
def test_any_spec_gives_a_documented_exit_code(directory, keys):
    assert_documented_exit_code(directory, keys)


@settings(max_examples=settings().max_examples * 4)
@given(
    st.lists(st.lists(FIELDS, max_size=4), max_size=14),
    st.sampled_from(",;\t"),
    st.booleans(),
    st.sampled_from(["zeros", "median"]),
)
def test_any_table_gives_a_documented_exit_code(directory, rows, separator, has_header, baseline):
    text = "\n".join(separator.join(row) for row in [*[NAMES] * has_header, *rows])
    assert_documented_exit_code(directory, {"inputs": "-", "baseline": baseline}, text)


@settings(max_examples=settings().max_examples * 4)
@given(st.lists(VALUES, max_size=3))
def test_any_json_gives_a_documented_exit_code(directory, lines):
    assert_documented_exit_code(directory, {"inputs": "-", "format": "json"}, "\n".join(map(json.dumps, lines)))


@st.composite
def generate_jobs(draw, min_features, max_features):
    feature_count, seed = draw(st.integers(min_features, max_features)), draw(st.integers(0, 999))
    layers = models.draw_layers([feature_count, *draw(st.lists(st.integers(2, 12), max_size=2)), 1], seed)
    graph = models.build_network(
        layers, draw(st.sampled_from(["Relu", "Tanh", "Softplus"])), batch=draw(st.sampled_from([None, 1]))
    )
    shape = (draw(st.integers(2, 3)), feature_count)
    row, *baselines = np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)
    row[0] = 3
    return graph, row, baselines, draw(st.sampled_from(BINARY_METHODS)), draw(st.integers(1, min(feature_count, 3)))


def compute_errors(directory, job, **flags):
    """Return the absolute differences from brute force, and the reported errors."""
    graph, row, baselines, method, order = job
    session, feature_count = ort.InferenceSession(graph.SerializeToString()), len(row)

    def evaluate_coalition(coalition):
        points = [np.where(np.isin(range(feature_count), coalition), row, baseline)[None] for baseline in baselines]
        return np.mean([session.run(None, {"x": point})[0].item() for point in points])

    synergies = brute_force.compute_synergies(evaluate_coalition, feature_count)
    expected = np.array(brute_force.distribute_synergies(synergies, method, order, feature_count), float)
    model = models.save_model(graph, directory / "generated.onnx")
    table = synergy(
        "run",
        model=model,
        inputs=[row.tolist()],
        baseline=np.array(baselines).tolist(),
        method=method,
        order=order,
        **flags,
    ).table[1:]
    return abs(table["value"].to_numpy() - expected), table["error"].to_numpy()


@given(generate_jobs(1, 6))
def test_exact_values_match_brute_force(directory, job):
    assert compute_errors(directory, job)[0].max() < 2e-5


def test_estimated_values_lie_within_their_errors(directory):
    covered = []

    @settings(max_examples=12)
    @given(generate_jobs(9, 9))
    def collect_coverage(job):
        difference, error = compute_errors(directory, job, engine="sampled", budget=200 * len(job[2]))
        covered.extend(difference <= error + 1e-6)

    collect_coverage()
    assert np.mean(covered) >= 0.95
