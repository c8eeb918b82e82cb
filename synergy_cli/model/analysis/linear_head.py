"""The dense layer that ends a graph with many output columns."""

from synergy_cli.core.arrays import Floats
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.builder import GraphBuilder
from synergy_cli.model.graph.protos import get_attributes

MIN_COLUMN_COUNT = 32
"""A narrower layer costs too little to be worth splitting off."""


def find_linear_head(builder: GraphBuilder) -> tuple[str, Floats] | None:
    """Return h [point, unit] and W [column, unit], if the output is h·Wᵀ plus a constant. Shapes must be traced."""
    producers, name = graphs.get_producers(builder.proto), builder.proto.graph.output[0].name
    shape = builder.get_shape(name)
    while (node := producers.get(name)) and len(shape) == 2 and shape[1] >= MIN_COLUMN_COUNT:
        variables = [item for item in node.input if item and builder.get_constant(item) is None]
        if node.domain or len(variables) != 1 or builder.get_shape(name) != shape:
            break
        name, attributes = variables[0], get_attributes(node)
        if node.op_type in ("Gemm", "MatMul") and name == node.input[0] and not attributes.get("transA"):
            weights = builder.get_constant(node.input[1])
            if weights is None or weights.ndim != 2:
                break
            return name, attributes.get("alpha", 1.0) * (weights if attributes.get("transB") else weights.T).astype(
                float
            )
        if node.op_type not in ("Identity", "Add"):
            break
    return None
