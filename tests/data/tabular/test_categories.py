"""Categorical columns are validated against the categories of the model's encoders."""

import numpy as np
import pytest

from synergy_cli import SynergyError, explain
from tests.support import models
from tests.support.models import make_tensor_info, node

ML = {"domain": "ai.onnx.ml"}


def save_text_model(directory, *vocabularies):
    """Each column of one string input has its own encoder, which gives 1, 2, 3, … and 0 if unknown."""
    nodes, weights = [], {}
    for index, keys in enumerate(vocabularies):
        weights[f"index{index}"] = np.array([index])
        rates = {"values_floats": [1.0 + rank for rank in range(len(keys))], "default_float": 0.0}
        nodes += [
            node("Gather", ["x", f"index{index}"], [f"column{index}"], axis=1),
            node("LabelEncoder", [f"column{index}"], [f"rate{index}"], keys_strings=keys, **rates, **ML),
        ]
    nodes.append(node("Sum", [f"rate{index}" for index in range(len(vocabularies))], ["y"]))
    inputs = [make_tensor_info("x", [None, len(vocabularies)], object)]
    return models.save_model(
        models.build_model(nodes, inputs, [make_tensor_info("y", [None, 1])], weights), directory / "m.onnx"
    )


def explain_csv(model, directory, text, baseline="zeros", **keys):
    (directory / "rows.csv").write_text(text)
    return explain(model, directory / "rows.csv", baseline, **keys)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["a", "nan"], 2),
        (["None", "a"], 1),
        (["None", "nan", "a"], 2),
        (["nan", "a", ""], 3),
        (["a", "NA"], 0),
    ],
)
@pytest.mark.parametrize("field", ["", "#N/A"])
def test_a_missing_value_maps_to_its_encoders_missing_category(tmp_path, keys, expected, field):
    model = save_text_model(tmp_path, keys, ["b", "c", "d", "nan"])
    result = explain_csv(model, tmp_path, f"p,q\n{field},b\na,\n")
    assert result.predictions.tolist() == [expected + 1, keys.index("a") + 1 + 4]
    assert result.baseline_predictions[0] == expected + 4


@pytest.mark.parametrize("first_row", ["red,small", "RED,tiny", "red,"])
def test_a_first_row_of_categories_is_data(tmp_path, first_row):
    model = save_text_model(tmp_path, ["red", "blue"], ["small", "large"])
    assert len(explain_csv(model, tmp_path, f"{first_row}\nblue,large\nblue,large\n")) == 3
    assert len(explain_csv(model, tmp_path, f"color,size\n{first_row}\nblue,large\n")) == 2


def test_integer_categories_match_with_or_without_a_fraction(tmp_path):
    model = save_text_model(tmp_path, ["1", "2"], ["1.0", "2.0"])
    assert explain_csv(model, tmp_path, "p,q\n2.0,1\n").predictions.tolist() == [3]


def test_a_column_of_mostly_unknown_texts_is_rejected(tmp_path):
    model = save_text_model(tmp_path, ["red", "blue"], ["small", "large"])
    with pytest.raises(SynergyError, match=r"column 'p'.* 2 of the first 3 .*'large'.*knows: 'blue', 'red'"):
        explain_csv(model, tmp_path, "p,q\nsmall,red\nlarge,blue\nred,small\n", rows=2)
    with pytest.raises(SynergyError, match="inline baseline"):
        explain_csv(model, tmp_path, "p,q\nred,small\n", [["0", "small"], ["1", "small"]])
    assert len(explain_csv(model, tmp_path, "p,q\ngreen,small\nteal,small\nred,\nblue,\n")) == 4


TREE = {
    "n_targets": 1,
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_EQ", "LEAF", "LEAF"],
    "nodes_values": [1.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [5.0, 1.0],
}
CAST = node("Cast", ["x"], ["code"], to=7)
SUM_HOT = [node("MatMul", ["hot", "rates"], ["y"])]
CODE_READERS = {
    "OneHotEncoder": [CAST, node("OneHotEncoder", ["code"], ["hot"], cats_int64s=[0, 1, 2], **ML), *SUM_HOT],
    "OneHot": [CAST, node("OneHot", ["code", "depth", "off_on"], ["hot"]), *SUM_HOT],
    "LabelEncoder": [
        node("LabelEncoder", ["x"], ["y"], keys_floats=[0.0, 1.0, 2.0], values_floats=[1.0, 5.0, 2.0], **ML)
    ],
    "Gather": [CAST, node("Gather", ["rates", "code"], ["y"])],
    "tree": [node("TreeEnsembleRegressor", ["x"], ["y"], **TREE, **ML)],
}


def save_code_model(directory, nodes):
    weights = {"rates": np.float32([1, 5, 2]), "depth": np.array(3), "off_on": np.float32([0, 1])}
    graph = models.build_model(nodes, [make_tensor_info("x", [None, 1])], [make_tensor_info("y", [None, 1])], weights)
    return models.save_model(graph, directory / "m.onnx")


@pytest.mark.parametrize("reader", CODE_READERS)
@pytest.mark.parametrize("real_values", [[10, 20, 30], [0.5, 1.5, 2]])
def test_real_values_instead_of_codes_are_rejected(tmp_path, reader, real_values):
    model = save_code_model(tmp_path, CODE_READERS[reader])
    assert explain(model, [[2], [2], [1]], "zeros").predictions[2] == 5
    with pytest.raises(SynergyError, match="unknown categories"):
        explain(model, np.array(real_values)[:, None], "zeros")


def test_values_that_the_graph_turns_into_codes_are_accepted(tmp_path):
    binning = [node("Cast", ["x"], ["integer"], to=7), node("Mod", ["integer", "depth"], ["code"])]
    model = save_code_model(tmp_path, [*binning, *CODE_READERS["OneHotEncoder"][1:]])
    assert explain(model, [[10], [20], [30]], "zeros").predictions.tolist() == [5, 2, 1]
