"""The table of ONNX operator traits.

Every shortcut checks these traits. An operator that is not listed has none, and so disables the shortcut.
"""

from enum import Flag, auto
from functools import reduce
from operator import or_

from synergy_cli.model.graph.protos import pb


class Trait(Flag):
    NONE = 0
    ELEMENTWISE = auto()
    """Each output element depends only on the same element of each input, after broadcasting."""
    DATA_MOVEMENT = auto()
    """Copies elements of its first input to indices that its other inputs decide."""
    CONCATENATION = auto()
    """Copies the elements of all its inputs."""
    ALONG_AXES = auto()
    """Combines elements along the axes that its attributes or its second input name."""
    PER_ROW = auto()
    """Treats the indices of its inputs' first axis independently."""
    RECURRENT = auto()
    CONTRACTION = auto()
    """Sums products over an axis that its operands share."""
    CONTROL_FLOW = auto()
    SHAPE_ONLY = auto()
    """Reads the shape of its input, and none of its values."""

    LINEAR = auto()
    """Affine in its first input, on floats."""
    ADDITIVE = auto()
    """Affine in all its inputs together."""
    BILINEAR = auto()
    """Affine in any one input."""
    ANALYTIC = auto()
    """Real-analytic wherever it is finite."""

    KINKED = auto()
    """Continuous, with a discontinuous gradient."""
    POSSIBLY_KINKED = auto()
    """Continuous, but not known to be smooth."""
    PIECEWISE_CONSTANT = auto()
    PIECEWISE_LINEAR = auto()
    """In a lowered graph. The condition of a Where is classified at the node that computes it."""
    CONDITIONALLY_LINEAR = auto()
    """Affine in its first input if the others are constant, the output is a float, and dropout is off."""
    PRODUCT = auto()
    """Multiplies all its inputs."""
    BIASED_PRODUCT = auto()
    """Multiplies its first two inputs, and adds the third."""
    BOUNDED_SLOPE = auto()
    """Smooth and defined everywhere, with a bounded derivative."""
    LIPSCHITZ = auto()
    """Not affine, but keeps a small absolute error small. Log and Sqrt don't."""


_T = Trait
_DEFAULT_DOMAIN = {
    _T.ELEMENTWISE | _T.ANALYTIC | _T.LINEAR: "Identity Neg Div",
    _T.ELEMENTWISE | _T.ANALYTIC | _T.ADDITIVE: "Add Sub Sum Mean",
    _T.ELEMENTWISE | _T.ANALYTIC | _T.BILINEAR: "Mul",
    _T.ELEMENTWISE | _T.ANALYTIC: """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Gelu Log Log1p
        Mish Pow Reciprocal Sigmoid Sin Sinh Softplus Sqrt Swish Tan Tanh""",
    _T.ELEMENTWISE: """Abs And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu
        Clip Dropout Elu Equal Floor Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
        LessOrEqual Max Min Mod Not Or PRelu RegexFullMatch Relu Round Selu Shrink Sign Softsign StringConcat
        ThresholdedRelu Where Xor""",
    _T.DATA_MOVEMENT | _T.ANALYTIC | _T.LINEAR: """Expand Flatten Gather GatherElements GatherND Reshape Slice
        Split Squeeze Tile Transpose Unsqueeze""",
    _T.CONCATENATION | _T.ANALYTIC | _T.ADDITIVE: "Concat",
    _T.ALONG_AXES | _T.ANALYTIC | _T.LINEAR: "CumSum ReduceMean ReduceSum",
    _T.ALONG_AXES | _T.ANALYTIC: """CumProd LayerNormalization LogCumSumExp LogSoftmax
        MeanVarianceNormalization ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare RMSNormalization
        SimplifiedLayerNormalization Softmax""",
    _T.ALONG_AXES: """ArgMax ArgMin Hardmax LpNormalization ReduceL1 ReduceL2 ReduceMax ReduceMin
        ScatterElements TopK""",
    _T.PER_ROW | _T.ANALYTIC | _T.LINEAR: """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace
        GlobalAveragePool SpaceToDepth Trilu""",
    _T.PER_ROW | _T.ANALYTIC: "Attention GroupNormalization InstanceNormalization LRN RotaryEmbedding",
    _T.PER_ROW: """AffineGrid Col2Im ConvInteger DeformConv DequantizeLinear Det DFT GeGLU GlobalLpPool
        GlobalMaxPool GridSample LpPool MaxPool OneHot Pad QLinearConv QuantizeLinear Resize STFT
        StringNormalizer SwiGLU TfIdfVectorizer Upsample""",
    _T.RECURRENT: "GRU LSTM RNN",
    _T.CONTRACTION | _T.ANALYTIC | _T.BILINEAR: "MatMul",
    _T.CONTRACTION | _T.ANALYTIC | _T.LINEAR: "Gemm",
    _T.CONTRACTION | _T.ANALYTIC: "Einsum",
    _T.CONTRACTION: "MatMulInteger QLinearMatMul ScatterND",
    _T.CONTROL_FLOW: "If Loop Scan",
    _T.SHAPE_ONLY: "Shape Size",
}
_ML_DOMAIN = {
    _T.ELEMENTWISE | _T.ANALYTIC | _T.LINEAR: "Scaler",
    _T.ELEMENTWISE: "Binarizer CategoryMapper Imputer LabelEncoder",
    _T.DATA_MOVEMENT | _T.PER_ROW | _T.ANALYTIC | _T.LINEAR: "ArrayFeatureExtractor",
    _T.CONCATENATION | _T.PER_ROW | _T.ANALYTIC | _T.ADDITIVE: "FeatureVectorizer",
    _T.PER_ROW | _T.LINEAR: "LinearClassifier LinearRegressor",
    _T.PER_ROW: """Normalizer OneHotEncoder SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier
        TreeEnsembleRegressor""",
}
_MICROSOFT_DOMAIN = {
    _T.ELEMENTWISE | _T.ANALYTIC: "BiasGelu FastGelu Gelu QuickGelu",
    _T.PER_ROW: """Attention CDist DequantizeLinear EmbedLayerNormalization FusedConv GroupNorm MatMulNBits
        MultiHeadAttention MurmurHash3 QLinearAdd QLinearAveragePool QLinearGlobalAveragePool QLinearLeakyRelu
        QLinearMul QLinearSigmoid QuantizeLinear RotaryEmbedding SkipLayerNormalization
        SkipSimplifiedLayerNormalization Tokenizer""",
    _T.CONTRACTION: "FusedGemm FusedMatMul QGemm",
}
_DOMAINS = {
    "": _DEFAULT_DOMAIN,
    "ai.onnx": _DEFAULT_DOMAIN,
    "ai.onnx.ml": _ML_DOMAIN,
    "com.microsoft": _MICROSOFT_DOMAIN,
}
_SMOOTHNESS = {
    _T.KINKED: "Abs Clip HardSigmoid HardSwish LeakyRelu Max MaxPool Min PRelu ReduceL1 Relu Selu",
    _T.POSSIBLY_KINKED: "Celu Elu GlobalMaxPool ReduceMax ReduceMin Softsign",
    _T.PIECEWISE_CONSTANT: """ArgMax ArgMin Binarizer Ceil Equal Floor Greater GreaterOrEqual Hardmax IsInf IsNaN
        Less LessOrEqual Round Sign""",
    _T.PIECEWISE_LINEAR: "Max ReduceMax Relu Where",
    _T.CONDITIONALLY_LINEAR: "Cast CastLike Dropout Pad Resize",
    _T.PRODUCT: "Einsum MatMul Mul",
    _T.BIASED_PRODUCT: "Conv ConvTranspose Gemm",
    _T.BOUNDED_SLOPE | _T.LIPSCHITZ: "Erf Gelu LogSoftmax Sigmoid Softmax Softplus Tanh",
    _T.LIPSCHITZ: "Abs Clip Elu Greater LeakyRelu MaxPool Mish PRelu Relu Where",
}
"""Further traits of the operators above, in each domain that has them."""
_TRAITS = {
    (domain, op_type): reduce(or_, (extra for extra, names in _SMOOTHNESS.items() if op_type in names.split()), traits)
    for domain, table in _DOMAINS.items()
    for traits, op_types in table.items()
    for op_type in op_types.split()
}
FLOAT_TYPES = (pb.TensorProto.FLOAT, pb.TensorProto.DOUBLE)

# The operators that a search for a tensor's origin skips. These match by name, in any domain.
ID_PRESERVING_OPS = frozenset({"Cast", "Identity", "Reshape"})
WEIGHT_PRESERVING_OPS = frozenset({"Cast", "DequantizeLinear", "Identity", "Transpose"})
LABEL_MAPPING_OPS = ID_PRESERVING_OPS | {"CategoryMapper", "Flatten", "LabelEncoder", "Squeeze", "Unsqueeze"}
VALUE_PRESERVING_OPS = ID_PRESERVING_OPS | {
    "ArrayFeatureExtractor", "Concat", "Constant", "Flatten", "Gather", "Imputer", "Shape", "Slice", "Split",
    "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip
ORDER_PRESERVING_OPS = ID_PRESERVING_OPS | {
    "Exp", "Flatten", "LogSoftmax", "LpNormalization", "Normalizer", "Sigmoid", "Softmax",
}  # fmt: skip
"""These preserve each column's index, and the argmax."""


def get_traits(node: pb.NodeProto) -> Trait:
    """Return the traits of `node`, which depend on its attributes too."""
    traits = _TRAITS.get((node.domain, node.op_type), Trait.NONE)
    for attribute in node.attribute if traits else ():
        match attribute.name:
            case "to" if attribute.i in FLOAT_TYPES:
                traits |= Trait.LINEAR | Trait.ANALYTIC
            case "post_transform" if attribute.i or attribute.s not in (b"", b"NONE"):
                traits &= ~Trait.LINEAR
            case "training_mode" if attribute.i:
                return Trait.NONE
    return traits
