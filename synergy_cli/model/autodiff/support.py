"""The nodes to which lowerings and VJP rules apply."""

from synergy_cli.model.graph.op_traits import get_traits
from synergy_cli.model.graph.protos import pb

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_ATTRIBUTES_BY_GROUP = {
    "Celu Elu LeakyRelu Swish": "alpha",
    "Selu": "alpha gamma",
    "HardSigmoid": "alpha beta",
    "Gelu": "approximate",
    "Clip": "min max",
    "Cast CastLike": "to saturate round_mode",
    "Dropout": "ratio seed",
    "Gemm": "alpha beta transA transB",
    "Einsum": "equation",
    "Conv": f"{_WINDOW} group",
    "ConvTranspose": f"{_WINDOW} group output_padding",
    "MaxPool": f"{_WINDOW} ceil_mode storage_order",
    "AveragePool": f"{_WINDOW} ceil_mode count_include_pad",
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""": "axes keepdims noop_with_empty_axes",
    "Concat Flatten Gather GatherElements LogSoftmax Softmax": "axis",
    "BatchNormalization": "epsilon momentum spatial training_mode",
    "InstanceNormalization": "epsilon",
    "LayerNormalization RMSNormalization": "axis epsilon stash_type",
    "Reshape": "allowzero",
    "Squeeze Unsqueeze": "axes",
    "Transpose": "perm",
    "Split": "axis split num_outputs",
    "Slice": "axes starts ends",
    "GatherND": "batch_dims",
    "Trilu": "upper",
    "Pad": "mode pads value",
    "CumSum": "exclusive reverse",
    "LSTM GRU RNN": "activations direction hidden_size input_forget layout linear_before_reset",
    "Scaler": "offset scale",
    "Normalizer": "norm",
    "Imputer": "imputed_value_floats replaced_value_float",
    "LinearRegressor": "coefficients intercepts post_transform targets",
    "LinearClassifier": """coefficients intercepts post_transform multi_class classlabels_ints
        classlabels_strings""",
    "SVMRegressor": """coefficients kernel_params kernel_type n_supports one_class post_transform rho
        support_vectors""",
}
KNOWN_ATTRIBUTES = {
    op_type: frozenset(names.split()) for group, names in _ATTRIBUTES_BY_GROUP.items() for op_type in group.split()
}
"""Operator → the attributes that its rules account for. Any other one may change what it computes."""


def is_supported(node: pb.NodeProto) -> bool:
    """Whether `node` is the standard operator of its name, with known attributes only."""
    known = KNOWN_ATTRIBUTES.get(node.op_type, frozenset())
    return bool(get_traits(node)) and known.issuperset(item.name for item in node.attribute)
