"""ONNX's message classes, and conversions between them and numpy."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx as pb
from onnx import helper, numpy_helper
from onnx.helper import make_node

from synergy_cli.core.arrays import Array

__all__ = [
    "DTYPES", "EXTERNAL_INITIALIZERS", "get_attributes", "make_node", "make_tensor", "make_value_info", "pb", "to_array"
]  # fmt: skip

DTYPES: dict[int, np.dtype[Any]] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype
    for dtype in map(np.dtype, ("f2", "f4", "f8", "?", "O", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))
}
"""ONNX element type → dtype, for the types that numpy has natively."""
EXTERNAL_INITIALIZERS: WeakValueDictionary[str, Array] = WeakValueDictionary()
"""Large initializers, by the external location in their tensors. Model files and sessions own the arrays."""


def to_array(tensor: pb.TensorProto) -> Array:
    if tensor.external_data:
        return EXTERNAL_INITIALIZERS[tensor.external_data[0].value]
    if tensor.data_type == pb.TensorProto.STRING:  # numpy_helper rejects invalid UTF-8, which onnxruntime accepts
        return np.array([text.decode(errors="replace") for text in tensor.string_data], object).reshape(tensor.dims)
    return numpy_helper.to_array(tensor)


def get_attributes(node: pb.NodeProto, *names: str) -> dict[str, Any]:
    """Return the attributes `names` of `node`, or all of them. Number lists and tensors become arrays."""
    return {item.name: _get_attribute_value(item) for item in node.attribute if not names or item.name in names}


def _get_attribute_value(item: pb.AttributeProto) -> Any:
    match pb.AttributeProto.AttributeType.Name(item.type):
        case "INT":
            return item.i
        case "FLOAT":
            return item.f
        case "STRING":
            return item.s.decode(errors="replace")
        case "INTS":
            return np.array(item.ints, np.int64)
        case "FLOATS":
            return np.array(item.floats, np.float32)
        case "STRINGS":
            return [text.decode(errors="replace") for text in item.strings]
        case "TENSOR":
            return to_array(item.t)
    return item


def make_tensor(name: str, array: Array) -> pb.TensorProto:
    return numpy_helper.from_array(array, name)


def make_value_info(name: str, dtype: np.dtype[Any], shape: Sequence[int | None] | None = None) -> pb.ValueInfoProto:
    """Return a graph input or output, by default of any shape."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
