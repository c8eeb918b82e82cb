"""A column's class and sign come from the graph, and agree with its label output."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from synergy_cli import SynergyError, explain
from tests.support import media
from tests.support.command import synergy
from tests.support.graphs import ML, save_graph
from tests.support.models import make_tensor_info, node

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(20, 3)).astype(np.float32)
WEIGHTS = RNG.normal(size=(3, 3)).astype(np.float32)
LABEL_AND_SCORES = [make_tensor_info("label", None, object), make_tensor_info("y", None)]


def build_svm(labels, **attributes):
    """A linear SVM with one support vector for each class. It gives `label` and `scores`."""
    class_count = len(labels)
    coefficients = np.where(np.arange(class_count) > np.arange(class_count - 1)[:, None], -1.0, 1.0)
    return node(
        "SVMClassifier",
        ["x"],
        ["label", "scores"],
        classlabels_strings=labels,
        kernel_type="LINEAR",
        kernel_params=[0.0, 0.0, 0.0],
        support_vectors=WEIGHTS[:class_count].ravel().tolist(),
        vectors_per_class=[1] * class_count,
        coefficients=coefficients.ravel().tolist(),
        rho=[0.0] * (class_count * (class_count - 1) // 2),
        **ML,
        **attributes,
    )


def build_linear_classifier(labels, outputs, weights, **attributes):
    attributes |= {"coefficients": weights.T.ravel().tolist(), "intercepts": [0.0] * len(labels)}
    return node("LinearClassifier", ["x"], outputs, classlabels_strings=labels, **ML, **attributes)


def predict_labels(path):
    return ort.InferenceSession(path).run(["label"], {"x": ROWS})[0].ravel().astype(str).tolist()


@pytest.mark.parametrize("has_zipmap", [False, True])
def test_a_binary_svm_is_positive_for_the_class_that_it_predicts(tmp_path, has_zipmap):
    zipmap = node("ZipMap", ["scores"], ["y"], classlabels_strings=["no", "yes"], **ML)
    outputs = [LABEL_AND_SCORES[0], onnx.ValueInfoProto(name="y")] if has_zipmap else LABEL_AND_SCORES
    nodes = [build_svm(["no", "yes"]), zipmap if has_zipmap else "y = Identity(scores)"]
    path = save_graph(tmp_path, nodes, outputs=outputs)
    result = explain(path, ROWS, "zeros", order=1)
    assert result[0].target == "yes"
    assert np.where(result.predictions > 0, "yes", "no").tolist() == predict_labels(path)
    np.testing.assert_allclose(result.values, ROWS * (WEIGHTS[1] - WEIGHTS[0]), atol=1e-5)


def test_pairwise_columns_are_not_classes(tmp_path):
    path = save_graph(tmp_path, [build_svm(["a", "b", "c"]), "y = Identity(scores)"], outputs=LABEL_AND_SCORES)
    for target in (None, "predicted"):
        with pytest.raises(SynergyError, match=r"pairs of classes.*a vs b, a vs c, b vs c"):
            explain(path, ROWS, "zeros", target=target)
    result = explain(path, ROWS, "zeros", order=1, target="a vs c")
    np.testing.assert_allclose(result.values, ROWS * (WEIGHTS[0] - WEIGHTS[2]), atol=1e-5)


def test_predicted_follows_the_label_where_the_largest_probability_differs(tmp_path):
    svm = build_svm(["no", "yes"], prob_a=[-1.0], prob_b=[1.5])
    path = save_graph(tmp_path, [svm, "y = Identity(scores)"], outputs=LABEL_AND_SCORES)
    result = explain(path, ROWS, "zeros", target="predicted")
    assert result.heads["target"].to_list() == predict_labels(path)
    assert result.predictions.min() < 0.5


def test_one_score_for_two_classes_explains_either(tmp_path):
    classifier = build_linear_classifier(["no", "yes"], ["label", "scores"], WEIGHTS[:, :1] * [-1, 1])
    nodes = [classifier, "y = ml.ArrayFeatureExtractor(scores, second)"]
    path = save_graph(tmp_path, nodes, {"second": np.array(1)}, outputs=LABEL_AND_SCORES)
    assert explain(path, ROWS, "zeros")[0].target == "yes"
    result = explain(path, ROWS, "zeros", target="predicted")
    assert result.heads["target"].to_list() == predict_labels(path)
    np.testing.assert_allclose(result.predictions, abs(ROWS @ WEIGHTS[:, 0]), atol=1e-5)


@pytest.mark.parametrize("selector", ["ArgMax", "ArgMin"])
def test_classes_are_named_as_the_label_output_names_them(tmp_path, selector):
    encoder = node("LabelEncoder", ["index"], ["label"], keys_int64s=[0, 1, 2], values_strings=list("cab"), **ML)
    nodes = [f"y = MatMul(x, w); index = {selector}(y, axis=1)", encoder]
    path = save_graph(tmp_path, nodes, {"w": WEIGHTS}, outputs=LABEL_AND_SCORES)
    assert explain(path, ROWS, "zeros", target="predicted").heads["target"].to_list() == predict_labels(path)


@pytest.mark.parametrize("other_output", ["y = MatMul(scores, w)", "y = Tanh(x)", "y = Gather(scores, cycle, axis=1)"])
def test_an_output_with_as_many_columns_as_classes_is_not_named_after_them(tmp_path, other_output):
    nodes = [build_linear_classifier(list("abc"), ["label", "scores"], WEIGHTS), other_output]
    path = save_graph(tmp_path, nodes, {"w": WEIGHTS, "cycle": np.array([1, 2, 0])}, outputs=LABEL_AND_SCORES)
    with pytest.raises(SynergyError, match=r"aren't known to be classes.*0, 1, 2"):
        explain(path, ROWS, "zeros")


def test_a_sequence_is_explained_concatenated_or_by_element(tmp_path):
    nodes = [
        build_linear_classifier(list("abc"), ["first", "p"], WEIGHTS, post_transform="SOFTMAX"),
        build_linear_classifier(["no", "yes"], ["second", "q"], WEIGHTS[:, :1] * [-1, 1], post_transform="LOGISTIC"),
        "y = SequenceConstruct(p, q)",
    ]
    output = onnx.helper.make_tensor_sequence_value_info("y", onnx.TensorProto.FLOAT, None)
    path = save_graph(tmp_path, nodes, outputs=[output])
    result = explain(path, ROWS[:1], "zeros", order=1, target="all")
    assert result.heads["target"].to_list() == ["0:a", "0:b", "0:c", "1:no", "1:yes"]
    coefficients = np.column_stack([WEIGHTS, -WEIGHTS[:, 0], WEIGHTS[:, 0]])
    np.testing.assert_allclose(result.values, ROWS[0] * coefficients.T, atol=1e-5)
    assert explain(path, ROWS, "zeros", model_output="y[1]")[0].target == "yes"
    with pytest.raises(SynergyError, match=r"model_output: y\[0\]"):
        explain(path, ROWS, "zeros", target="predicted")


def test_a_sequence_that_is_split_from_a_tensor_is_joined_again(tmp_path):
    output = onnx.helper.make_tensor_sequence_value_info("y", onnx.TensorProto.FLOAT, None)
    path = save_graph(tmp_path, "z = MatMul(x, w); y = SplitToSequence(z, axis=1)", {"w": WEIGHTS}, outputs=[output])
    result = explain(path, ROWS, "zeros", order=1, target="2")
    np.testing.assert_allclose(result.values, ROWS * WEIGHTS[:, 2], atol=1e-5)


@pytest.mark.parametrize("link", ["Identity", "Softmax"])
def test_an_output_for_each_token_is_sized_for_each_text(tmp_path, link):
    scores = np.arange(len(media.VOCABULARY), dtype=np.float32)
    inputs = [make_tensor_info("input_ids", ["batch", "length"], np.int64)]
    path = save_graph(tmp_path, f"z = Gather(scores, input_ids); y = {link}(z)", {"scores": scores}, inputs)
    texts = ["good", "the film was not bad the film was not good"]
    keys = {
        "tokenizer": media.save_tokenizer(tmp_path / "tokenizer.json"),
        "text": texts,
        "baseline": "unk",
        "order": 1,
    }
    predicted = explain(path, **keys, target="predicted")
    assert predicted.heads["target"].to_list() == ["1", "10"]
    assert predicted.predictions.tolist() == [media.VOCABULARY.index("good")] * 2
    assert explain(path, **keys, target="all").heads["row"].to_list() == [0] * 3 + [1] * 12
    assert explain(path, **keys, target="9").heads["status"].to_list() == ["failed", "ok"]


def test_the_negated_export_of_one_versus_rest_svms_is_rejected(tmp_path):
    nodes = [build_svm(["no", "yes"]), "y = Slice(scores, one, two, one)"]
    path = save_graph(tmp_path, nodes, {"one": np.array([1]), "two": np.array([2])})
    proto = onnx.load(path)
    proto.producer_name = "skl2onnx"
    onnx.save(proto, path)
    with pytest.raises(SynergyError, match="OneVsRestClassifier of SVMs"):
        explain(path, ROWS, "zeros")


def test_init_writes_a_spec_that_runs_where_no_column_is_predicted(tmp_path):
    path = save_graph(tmp_path, [build_svm(["a", "b", "c"]), "y = Identity(scores)"], outputs=LABEL_AND_SCORES)
    np.save(tmp_path / "rows.npy", ROWS)
    assert synergy("init", path, inputs=tmp_path / "rows.npy", out=tmp_path / "spec.yaml").code == 0
    assert explain(spec=tmp_path / "spec.yaml", rows=0).heads["target"].to_list() == ["a vs b", "a vs c", "b vs c"]
