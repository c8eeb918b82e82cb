import json
import os
import pty
import subprocess

import jsonschema
import numpy as np
import pytest
import yaml

from synergy_cli import __version__, explain
from synergy_cli.cli.main import COMMANDS
from synergy_cli.spec.schema import Spec
from tests.support import models
from tests.support.command import QUADRATIC, ROOT, start_process, synergy

PAPER_SPEC = ROOT / "configs/quadratic.yaml"
HEADER = "row,method,order,target,scale,size,feature_1,feature_2,value,error,prediction,status"
# The others need a download; separate tests run them on small models.
CONFIGS = [path for path in sorted(ROOT.glob("configs/*.yaml")) if "pretrained" not in path.read_text()]


def test_the_papers_example_as_csv():
    result = synergy("run", PAPER_SPEC)
    assert (result.code, result.err) == (0, "")
    assert result.out.splitlines()[0] == HEADER
    assert result.table.select("feature_1", "feature_2", "value").rows() == [
        (None, None, -15), ("x1", None, 2), ("x2", None, -3), ("x3", None, 0),
        ("x1", "x2", 0), ("x1", "x3", 1), ("x2", "x3", 0),
    ]  # fmt: skip


def test_flags_override_or_replace_the_spec():
    overridden = synergy("run", PAPER_SPEC, "--method", "shapley,synergy", "--method", "banzhaf", baseline="1,0,0")
    without_spec = synergy(
        "run",
        model=QUADRATIC,
        inputs="1,1,1",
        baseline={"x1": 1, "x2": 0, "x3": 0},
        method="shapley,synergy,banzhaf",
    )
    assert overridden.out == without_spec.out
    assert overridden.table.filter(method="shapley")["value"].to_list() == [-13, 0, -3, 1]


def test_total_involving_and_top():
    def list_pair_totals(**flags):
        return (
            synergy("run", PAPER_SPEC, total=True, **flags)
            .table.filter(size=2)
            .select("feature_1", "feature_2", "total")
            .rows()
        )

    assert list_pair_totals() == [("x1", "x2", -1), ("x1", "x3", 3), ("x2", "x3", -3)]
    assert list_pair_totals(involving="x3") == [("x1", "x3", 3), ("x2", "x3", -3)]
    assert list_pair_totals(involving="x3", top=1) == [("x1", "x3", 3)]
    assert synergy("run", PAPER_SPEC, top=4).table["value"].to_list() == [-15, 2, -3, 0, 1]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.name)
def test_every_config_runs_and_matches_the_schemas(config):
    result = synergy("run", config, format="json")
    assert result.code == 0, result.err
    assert all(abs(item["residual"]) < 1e-2 for item in result.json["explanations"])
    jsonschema.validate(
        result.json | {"explanations": result.json["explanations"][:3]}, synergy("schema", "result").json
    )
    jsonschema.validate(
        yaml.safe_load(config.read_text().replace("0:3", "'0:3'").replace("0:2", "'0:2'")),
        synergy("schema").json,
    )


def test_run_record_reproduces_the_values():
    first = explain(spec=ROOT / "configs/wine.yaml")
    np.testing.assert_array_equal(
        explain(**first.run["spec"] | {"baseline": first.run["baseline"]}).values, first.values
    )


def test_the_table_ranks_sets_and_omits_rounding_noise(tmp_path):
    lines = synergy("run", PAPER_SPEC, format="table").out.splitlines()
    assert [line.split("  ")[1].strip() for line in lines[2:5]] == ["x2 = 1", "x1 = 1", "x1 = 1 × x3 = 1"]
    assert "█│" in lines[2] and "│█" in lines[3] and "residual 0" in lines[6]
    linear = models.save_model(
        models.build_network([(np.float32([[1.1], [2.3], [3.7]]), np.float32([250]))]), tmp_path / "m.onnx"
    )
    assert "×" not in synergy("run", model=linear, inputs="0.3,0.7,0.9", baseline="zeros", format="table").out


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("modle: m.onnx", ["line 1", "'modle'", "Did you mean 'model'"]),
        ("order: 2\norder: 3", ["line 2", "twice"]),
        ("checks: [{max_abs: 1, featurs: a}]", ["'features'"]),
        ("model: !!python/object/apply:os.getcwd []", ["only data"]),
        ("model: [unclosed", ["not valid YAML"]),
        ("- a list", ["not a spec"]),
        ("a: " + "[" * 5000, ["nested"]),
        (
            "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n"
            + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 10}]\n" for i in range(1, 9)),
            ["aliases"],
        ),
        ("#" * 2**22 + "\n", ["MiB"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_invalid_spec_is_a_usage_error(tmp_path, text, phrases):
    (tmp_path / "spec.yaml").write_text(text)
    assert synergy("run", tmp_path / "spec.yaml").assert_usage_error(*phrases)


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ({"model": "nowhere.onnx"}, ["doesn't exist"]),
        ({"model": PAPER_SPEC}, ["not an ONNX model"]),
        ({"inputs": "nowhere.csv"}, ["no file nowhere.csv"]),
        ({"inputs": "1,2"}, ["[2]", "[3]"]),
        ({"baseline": "zeroes"}, ["zeros, mean or median"]),
        ({"order": 0}, ["whole number from 1"]),
        ({"order": 4}, ["only 3 features"]),
        ({"method": "shapely"}, ["'shapley'"]),
        ({"rows": "1-5"}, ["0:100,250"]),
        ({"shard": "0/2"}, ["counted from 1"]),
        ({"engine": "exact", "budget": 4}, ["8 model calls", "at most 2 features"]),
        ({"engine": "path"}, ["doesn't compute"]),
        ({"inputs": "0,0,0"}, ["No row differs"]),
    ],
    ids=str,
)
def test_invalid_input_leaves_the_output_file_unchanged(tmp_path, flags, phrases):
    (tmp_path / "out.csv").write_text("earlier")
    assert synergy("run", PAPER_SPEC, out=tmp_path / "out.csv", **flags).assert_usage_error(*phrases)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "earlier")]


@pytest.mark.parametrize("number", ["0.50", "5e-1", ".5"])
def test_a_number_in_a_spec_is_not_parsed_as_a_file_name(tmp_path, number):
    (tmp_path / "spec.yaml").write_text(f"model: {QUADRATIC}\ninputs: [[1, 1, 1]]\nbaseline: {number}")
    assert synergy("run", tmp_path / "spec.yaml").table["value"][0] == 1 - 1.5 + 0.25 - 15


def test_missing_baseline_error_lists_the_choices():
    assert synergy("run", model=QUADRATIC, inputs="1,1,1").assert_usage_error("zeros, mean, median")


def test_an_invalid_field_fails_its_row_with_exit_3():
    result = synergy("run", PAPER_SPEC, inputs="-", stdin="x1,x2,x3\n1,1,1\n1,oops,1\n2,2,2\n")
    assert result.code == 3
    assert "Row 1 of standard input failed. x2: 'oops' is not a number" in result.err
    assert result.table.filter(row=1).select("size", "value", "status").rows() == [(0, None, "failed")]
    assert len(result.table) == 15


def test_dry_run_reports_the_cost_and_writes_nothing(tmp_path):
    result = synergy("run", PAPER_SPEC, dry_run=True, inputs=[[1, 1, 1], [0, 2, 2]], out=tmp_path / "out.csv")
    assert "exact, for shapley-taylor on 2 rows" in result.out and "12 expected, at most 8 a row" in result.out
    assert not list(tmp_path.iterdir())


def test_help_has_every_key_and_an_example():
    assert synergy("--version").out == f"synergy {__version__}\n"
    assert all(f"--{key.replace('_', '-')}" in synergy("run", "--help").out for key in Spec.model_fields)
    assert [name for name in COMMANDS if "Example" not in synergy(name, "--help").out] == []


def test_json_lines_in_a_pipe_are_streamed():
    with start_process("run", PAPER_SPEC, inputs="-", format="jsonl") as process:
        for x in (1, 2, 3):
            process.stdin.write(json.dumps({"x1": x, "x2": 1, "x3": 1}).encode() + b"\n")
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["interactions"][0]["value"] == 2 * x
        process.stdin.close()
        assert process.wait(30) == 0


def test_broken_pipe_exits_without_an_error(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((200_000, 3)))
    with start_process("run", PAPER_SPEC, inputs=tmp_path / "rows.npy") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait(30)) == (b"", 0)


def test_a_terminal_gets_a_table_and_no_color_is_honored(monkeypatch):
    def run_on_terminal():
        reader, terminal = pty.openpty()
        with start_process("run", PAPER_SPEC, options={"stdout": terminal, "stderr": subprocess.DEVNULL}) as process:
            assert process.wait(30) == 0
            text = os.read(reader, 2**16).decode()
        os.close(reader)
        os.close(terminal)
        return text

    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[38;" in run_on_terminal()
    monkeypatch.setenv("NO_COLOR", "1")
    assert "x1 = 1 × x3 = 1" in (plain := run_on_terminal()) and "\x1b[38;" not in plain
