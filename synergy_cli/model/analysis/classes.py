"""Metadata of an output's columns, derived from the operators that compute them and from the label output."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from synergy_cli.core.arrays import Array, Ints, Tensors
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.analysis.row_independence import keeps_batch_axis_first
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import LABEL_MAPPING_OPS, ORDER_PRESERVING_OPS, Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, make_value_info, pb
from synergy_cli.model.outputs import OutputSpec, get_class_labels, list_outputs
from synergy_cli.model.session import Session, open_subgraph

LOOKUP_OPS = ("ArrayFeatureExtractor", "Gather")
MIN_LABEL_AGREEMENT = 0.75
"""An SVM's label breaks tied votes in another way than its one-versus-rest scores do."""


@dataclass(frozen=True)
class LabelSource:
    """The ArgMax, ArgMin or classifier behind a label output."""

    proto: pb.ModelProto
    node: pb.NodeProto
    output: str

    @property
    def score_tensor(self) -> str:
        return self.node.input[0] if self.node.op_type.startswith("Arg") else self.node.output[-1]

    def list_names(self, width: int) -> tuple[str, ...] | None:
        """Return the label output's name for each class, or None if the class count is not `width`."""
        labels = get_class_labels(self.node) or tuple(map(str, range(width)))
        is_text = bool(get_attributes(self.node, "classlabels_strings").get("classlabels_strings"))
        values = np.array(labels, object) if is_text else np.array(labels).astype(np.int64)
        new_input = make_value_info(self.node.output[0], values.dtype)
        mapping = graphs.extract_subgraph(self.proto, [self.output], [new_input])
        table_names = {node.input[0] for node in mapping.graph.node if node.op_type in LOOKUP_OPS}
        tables = [tensor for tensor in mapping.graph.initializer if tensor.name in table_names]
        if len(labels) != width or any(np.prod(table.dims) != width for table in tables):
            return None
        with suppress(SynergyError, ValueError):
            session = Session(mapping, optimize=False)
            feeds = ({self.node.output[0]: value} for value in values[:, None])
            return tuple(str(session.run_feeds(feed)[0].item()) for feed in feeds)
        return None

    def predict_columns(self, tensors: Tensors) -> Ints:
        """Return [row]: the index of the predicted class."""
        if self.node.op_type in ("LinearClassifier", "TreeEnsembleClassifier"):
            # Their label is the argmax of the scores, but onnxruntime may return its index instead of its name.
            return self._session.run(tensors)[1].argmax(axis=1)
        predictions = self._session.run(tensors)[0][:, 0]
        if self.node.op_type == "SVMClassifier" and (labels := get_class_labels(self.node)):
            indices = {label: index for index, label in enumerate(labels)}
            return np.array([indices[str(label)] for label in predictions.tolist()], int)
        return predictions

    @cached_property
    def _session(self) -> Session:
        is_batched = keeps_batch_axis_first(graphs.extract_subgraph(self.proto, [self.score_tensor]))
        return open_subgraph(self.proto, self.node.output, is_unbatched=not is_batched)


@dataclass(frozen=True)
class ColumnMetadata:
    names: tuple[str, ...] | None = None
    are_classes: bool = False
    label_source: LabelSource | None = None
    """Set where the predicted class need not be the largest column."""
    no_prediction_reason: str | None = None
    """Set where no column is the predicted one. It completes "The output … has N columns that"."""


def extract_scores(proto: pb.ModelProto, output: OutputSpec) -> pb.ModelProto:
    """Return the subgraph that computes `output` as one tensor. Two classes get one column each, in order."""
    tensors = [_find_all_class_scores(proto, name) for name in output.tensors]
    scores = graphs.extract_subgraph(proto, tensors)
    if proto.producer_name == "skl2onnx":
        _validate_one_versus_rest(scores)
    for index, name in enumerate(tensors):
        node = _find_classifier(proto, name)
        if node and _has_pairwise_scores(node) and len(get_class_labels(node) or ()) == 2:
            # onnxruntime returns [−d, d], where d is libsvm's decision value for the first class.
            tensors[index] = graphs.append_node(scores, "Gather", name, np.array([1, 0], np.int64), axis=1)
    if output.is_opaque_sequence:
        tensors = [graphs.append_node(scores, "ConcatFromSequence", *tensors, axis=-1)]
    elif len(tensors) > 1:
        flattened = [graphs.append_node(scores, "Flatten", name) for name in tensors]
        tensors = [graphs.append_node(scores, "Concat", *flattened, axis=1)]
    return scores if tensors == [scores.graph.output[0].name] else graphs.extract_subgraph(scores, tensors)


def describe_columns(
    proto: pb.ModelProto, output: OutputSpec, validation_inputs: Tensors, scores: Array
) -> ColumnMetadata:
    """Return the column metadata of `output`. `scores` is the output of `extract_scores` on `validation_inputs`."""
    if output.is_hidden_state:
        return ColumnMetadata(no_prediction_reason="are hidden units, not classes. Export the model with its head")
    if len(output.tensors) > 1:
        return _describe_sequence(proto, output, validation_inputs)
    tensor, width = _find_all_class_scores(proto, output.tensors[0]), scores.shape[1]
    classifier = _find_classifier(proto, tensor)
    labels = get_class_labels(classifier) if classifier else None
    if classifier and labels and len(labels) > 2 and _has_pairwise_scores(classifier):
        return ColumnMetadata(
            tuple(f"{first} vs {second}" for first, second in combinations(labels, 2)),
            no_prediction_reason="compare pairs of classes. For one column per class, export the SVM with "
            "probability=True, or with decision_function_shape='ovr' and without ZipMap",
        )
    origin = _skip_order_preserving(proto, tensor)
    for source in _list_label_sources(proto):
        source_origin = _skip_order_preserving(proto, source.score_tensor)
        if _are_connected_without_weights(proto, origin, source_origin) and (names := source.list_names(width)):
            if origin == source_origin and source.node.op_type != "ArgMin":
                # An SVM's label comes from its votes, whatever its probabilities are.
                return ColumnMetadata(names, True, source if source.node.op_type == "SVMClassifier" else None)
            predicted = source.predict_columns(validation_inputs)
            if np.mean(predicted == scores.argmax(axis=1)) >= MIN_LABEL_AGREEMENT:
                return ColumnMetadata(names, True, source)
            if np.mean(predicted == scores.argmin(axis=1)) >= MIN_LABEL_AGREEMENT:
                return ColumnMetadata(names, False, source)
    labels = output.labels or labels
    return ColumnMetadata(labels, True) if labels and len(labels) == width else ColumnMetadata()


def _describe_sequence(proto: pb.ModelProto, output: OutputSpec, validation_inputs: Tensors) -> ColumnMetadata:
    session = open_subgraph(proto, output.tensors, optimize=False, is_unbatched=True)
    by_tensor = dict(zip(dict.fromkeys(output.tensors), session.run(validation_inputs), strict=True))
    names = []
    for index, tensor in enumerate(output.tensors):
        element = OutputSpec(output.name, (tensor,), True)
        scores = by_tensor[tensor]
        labels = describe_columns(proto, element, validation_inputs, scores).names or range(scores.shape[1])
        names += [f"{index}:{label}" for label in labels]
    reason = f"belong to {len(output.tensors)} tensors. `model_output: {output.name}[0]` selects the first"
    return ColumnMetadata(tuple(names), no_prediction_reason=reason)


def _validate_one_versus_rest(proto: pb.ModelProto) -> None:
    """skl2onnx slices out a binary SVM's second score, which is the first class's, as the second class's."""
    for node in (node for node in proto.graph.node if node.op_type == "Slice" and len(node.input) > 1):
        svm, starts = _find_classifier(proto, node.input[0]), graphs.get_constant(proto, node.input[1])
        if svm and _has_pairwise_scores(svm) and starts is not None and starts.tolist() == [1]:
            raise SynergyError(
                "skl2onnx exports a OneVsRestClassifier of SVMs with every score negated, so its labels are "
                "wrong too. Export the SVM itself, or fit it with probability=True."
            )


def _skip_order_preserving(proto: pb.ModelProto, tensor: str) -> str:
    producers = graphs.get_producers(proto)
    while (node := producers.get(tensor)) is not None and node.op_type in ORDER_PRESERVING_OPS:
        tensor = node.input[0]
    return tensor


def _find_classifier(proto: pb.ModelProto, tensor: str) -> pb.NodeProto | None:
    """Return the classifier whose score columns `tensor` holds in their original order."""
    origin = _skip_order_preserving(proto, tensor)
    node = graphs.get_producers(proto).get(origin)
    return node if node and node.op_type.endswith("Classifier") and origin == node.output[-1] else None


def _has_pairwise_scores(node: pb.NodeProto) -> bool:
    names = {item.name for item in node.attribute if item.ints or item.floats}
    return node.op_type == "SVMClassifier" and "vectors_per_class" in names and "prob_a" not in names


def _find_all_class_scores(proto: pb.ModelProto, tensor: str) -> str:
    """If `tensor` is the second of a classifier's two scores, as in LinearSVC, return the tensor with both."""
    node = graphs.get_producers(proto).get(tensor)
    if node is not None and node.op_type == "ArrayFeatureExtractor":
        classifier, index = _find_classifier(proto, node.input[0]), graphs.get_constant(proto, node.input[1])
        is_binary = classifier is not None and len(get_class_labels(classifier) or ()) == 2
        if is_binary and index is not None and index.ravel().tolist() == [1]:
            return node.input[0]
    return tensor


def _list_label_sources(proto: pb.ModelProto) -> list[LabelSource]:
    producers, sources = graphs.get_producers(proto), []
    for output in (output for output in list_outputs(proto) if not output.is_scores):
        node = producers.get(output.name)
        while node is not None and node.op_type in (*LABEL_MAPPING_OPS, *LOOKUP_OPS):
            node = producers.get(node.input[1 if node.op_type in LOOKUP_OPS else 0])
        if node is not None and node.op_type.endswith(("ArgMax", "ArgMin", "Classifier")):
            sources.append(LabelSource(proto, node, output.name))
    return sources


def _are_connected_without_weights(proto: pb.ModelProto, first: str, second: str) -> bool:
    """Return whether one tensor is computed from the other with no layer of weights between them."""
    producers = graphs.get_producers(proto)
    for later, earlier in ((first, second), (second, first)):
        intermediate_tensors = graphs.find_upstream_tensors(proto, [later], [earlier])
        nodes = [producers[name] for name in intermediate_tensors - {earlier} if name in producers]
        if earlier in intermediate_tensors:
            return not any(Trait.CONTRACTION in get_traits(node) for node in nodes)
    return False
