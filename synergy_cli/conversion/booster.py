"""What the gradient boosting libraries share: their graph is encoders, one tree operator and a link.

A library's converter supplies only the trees, as the converters get the link and the base score of many
objectives wrong.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from synergy_cli.conversion import graph_assembly
from synergy_cli.conversion.columns import TableSchema
from synergy_cli.conversion.source_model import SourceModel
from synergy_cli.core.arrays import Floats
from synergy_cli.core.errors import import_optional
from synergy_cli.model.graph.graphs import append_node
from synergy_cli.model.graph.protos import get_attributes, make_node, make_tensor, pb
from synergy_cli.model.links import Link

CONVERTER_OPSET = 15
"""The highest that onnxmltools accepts."""


@dataclass(frozen=True)
class Trees:
    attributes: dict[str, Any]
    """The `nodes_*` and `target_*` attributes of a TreeEnsembleRegressor."""
    base_values: Floats
    """[margin column]"""


class Booster(SourceModel):
    is_exact = True
    input_dtype: type[np.floating] = np.float32
    """The precision in which the library compares a value with a threshold."""
    missing_value = np.nan
    """A number that the library treats as NaN."""

    @abstractmethod
    def export_trees(self) -> Trees:
        """Return the trees that sum to `predict_margin`."""

    def iter_graphs(self, schema: TableSchema, link: Link | None) -> Iterator[pb.ModelProto]:
        proto = graph_assembly.create_graph(schema)
        self.append_trees(proto, graph_assembly.append_matrix(proto, schema), link)
        yield proto

    def append_trees(self, proto: pb.ModelProto, matrix: str, link: Link | None) -> None:
        """Complete `proto` with the trees that read the tensor `matrix`, the link and the outputs."""
        trees, matrix = self.export_trees(), graph_assembly.append_cast(proto, matrix, self.input_dtype)
        if not np.isnan(self.missing_value):
            # An Equal node would mark every column as categorical.
            value, nan = np.array([self.missing_value, np.nan], self.input_dtype)[:, None]
            bounds = [append_node(proto, op_type, matrix, value) for op_type in ("GreaterOrEqual", "LessOrEqual")]
            matrix = append_node(proto, "Where", append_node(proto, "And", *bounds), nan, matrix)
        attributes: dict[str, Any] = trees.attributes | {"base_values": trees.base_values}
        for name in ("nodes_values", "target_weights", "base_values"):
            values = np.asarray(attributes.pop(name), self.input_dtype)
            is_double = self.input_dtype is np.float64
            attributes |= {f"{name}_as_tensor": make_tensor(name, values)} if is_double else {name: values}
        width, margin = len(trees.base_values), "synergy/trees"
        attributes = {
            name: item.tolist() if isinstance(item, np.ndarray) else item for name, item in attributes.items()
        }
        node = make_node(
            "TreeEnsembleRegressor", [matrix], [margin], domain=graph_assembly.ML_DOMAIN, n_targets=width, **attributes
        )
        proto.graph.node.append(node)
        graph_assembly.append_link(proto, margin, width, link, self.classes)


def run_onnxmltools(library: str, booster: Any, feature_count: int) -> dict[str, Any]:
    """Convert `booster`, a regressor with one output, and return its tree attributes."""
    convert = getattr(import_optional("onnxmltools", "convert"), f"convert_{library}")
    tensor_type = import_optional("onnxmltools.convert.common.data_types", "convert").FloatTensorType
    initial_types = [("input", tensor_type([None, feature_count]))]
    return read_tree_attributes(convert(booster, initial_types=initial_types, target_opset=CONVERTER_OPSET))


def read_tree_attributes(proto: pb.ModelProto) -> dict[str, Any]:
    [node] = (node for node in proto.graph.node if node.op_type.startswith("TreeEnsemble"))
    names = [item.name for item in node.attribute if item.name.startswith(("nodes_", "target_", "class_"))]
    attributes = get_attributes(node, *(name for name in names if name != "nodes_hitrates"))
    return {name.replace("class_", "target_"): value for name, value in attributes.items()}
