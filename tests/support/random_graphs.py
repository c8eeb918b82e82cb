"""Random graphs from x [row, feature] to y [row, 2], with sparse weights and many kinds of operators."""

import numpy as np

from tests.support import trees
from tests.support.models import build_model, make_tensor_info, node

FEATURE_COUNT = 6
UNARY_OPS = ["Abs", "Elu", "Exp", "Floor", "Gelu", "LeakyRelu", "Neg", "Relu", "Sigmoid", "Sign", "Softplus", "Tanh"]
BINARY_OPS = ["Add", "Add", "Max", "Mean", "Mul", "Mul", "Sub", "Sum"]


class RandomGraph:
    """Each `add_*` method takes a tensor [row, width] and returns a new one, as (name, width)."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.tensors = [], {}, [("x", FEATURE_COUNT)]

    def build_proto(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_unary, self.add_binary, self.add_matrix] * 2
        summands = []
        for _ in range(self.rng.integers(1, 4)):
            self.tensors.append(self.add_selection(*self.tensors[0]))
            for step in self.rng.choice(steps, self.rng.integers(1, 5)):
                self.tensors.append(step(*self.tensors[-1]))
            if self.rng.random() < 0.4:
                step = self.rng.choice([self.add_hidden_layer, self.add_kernel, self.add_trees])
                self.tensors.append(step(*self.add_selection(*self.tensors[self.rng.choice([0, 0, -1])])))
            name, width = self.tensors[-1]
            summands.append(self.call_op("MatMul", name, self.draw_sparse(width, 2)))
        total = self.call_op("Sum", *summands)
        self.nodes.append(node(self.rng.choice(["Identity"] * 5 + ["Sigmoid", "Softmax", "Exp"]), [total], ["y"]))
        inputs, outputs = [make_tensor_info("x", [None, FEATURE_COUNT])], [make_tensor_info("y", [None, 2])]
        return build_model(self.nodes, inputs, outputs, self.weights, opset=20)

    def call_op(self, op_type, *operands, output_count=1, **attributes):
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"c{len(self.weights)}")
            if not isinstance(operand, str):
                self.weights[names[-1]] = operand
        outputs = [f"t{len(self.nodes)}_{index}" for index in range(output_count)]
        domain, _, op_type = op_type.rpartition(".")
        self.nodes.append(node(op_type, names, outputs, domain="ai.onnx.ml" if domain else "", **attributes))
        return outputs[0]

    def draw_sparse(self, *shape):
        return np.float32(self.rng.normal(0, 0.7, shape) * (self.rng.random(shape) < 0.6))

    def select_columns(self, name, width, count):
        return self.call_op("Gather", name, self.rng.integers(-width, width, count), axis=1)

    def draw_operand(self, width):
        return self.select_columns(*self.tensors[self.rng.integers(len(self.tensors))], self.rng.choice([1, width]))

    def add_selection(self, name, width):
        count = int(self.rng.integers(1, 5))
        if self.rng.random() < 0.5:
            return self.select_columns(name, width, count), count
        return self.call_op("ml.ArrayFeatureExtractor", name, self.rng.integers(width, size=count)), count

    def add_unary(self, name, width):
        return self.call_op(self.rng.choice(UNARY_OPS), name), width

    def add_binary(self, name, width):
        operands = [name, self.draw_sparse(width) if self.rng.random() < 0.3 else self.draw_operand(width)]
        return self.call_op(self.rng.choice(BINARY_OPS), *operands[:: self.rng.choice([1, -1])]), width

    def add_quotient(self, name, width):
        return self.call_op("Div", name, self.call_op("Cosh", self.call_op("Tanh", self.draw_operand(width)))), width

    def add_power(self, name, width):
        return self.call_op("Pow", name, np.float32(self.rng.integers(4))), width

    def add_distance(self, name, width):
        squares = self.call_op("ReduceSum", self.call_op("Mul", name, name), np.array([1]))
        quadratic = self.call_op(
            "Sum", squares, self.call_op("MatMul", name, self.draw_sparse(width, 2)), self.draw_sparse(2)
        )
        root = self.call_op("Sqrt", self.call_op("Relu", quadratic))
        return self.call_op("Pow", self.call_op("Mul", root, self.draw_sparse(2)), np.float32(2)), 2

    def add_hidden_layer(self, name, width):
        return self.add_unary(*self.add_matrix(name, width))

    def add_swish(self, name, width):
        return self.call_op("Mul", name, self.call_op("Sigmoid", name)), width

    def add_where(self, name, width):
        condition = self.call_op("Greater", self.draw_operand(width), np.float32(0.2))
        condition = condition if self.rng.random() < 0.7 else self.rng.random(width) < 0.5
        return self.call_op("Where", condition, name, self.draw_operand(width)), width

    def add_imputer(self, name, width):
        return self.call_op("ml.Imputer", name, imputed_value_floats=[0.7], replaced_value_float=np.nan), width

    def add_scaler(self, name, width):
        offset, scale = self.draw_sparse(2, width).tolist()
        return self.call_op("ml.Scaler", name, offset=offset, scale=scale), width

    def add_batch_normalization(self, name, width):
        return self.call_op("BatchNormalization", name, *self.draw_sparse(3, width), np.full(width, 2, "f4")), width

    def add_matrix(self, name, width):
        matrix, bias = self.draw_sparse(3, width), self.draw_sparse(3)
        match self.rng.integers(4):
            case 0:
                return self.call_op("Gemm", name, matrix, bias, transB=1, alpha=0.5, beta=2.0), 3
            case 1:
                return self.call_op("Einsum", matrix, name, equation="oi,...i->...o"), 3
            case 2:
                parameters = {"coefficients": matrix.ravel().tolist(), "intercepts": bias.tolist()}
                return self.call_op("ml.LinearRegressor", name, targets=3, **parameters), 3
        return self.call_op("MatMul", name, matrix.T), 3

    def add_convolution(self, name, width):
        if self.rng.random() < 0.5:
            channels = self.call_op("Unsqueeze", name, np.array([2]))
            result = self.call_op("Conv", channels, self.draw_sparse(2 * width, 1, 1), group=width)
        else:
            sequence = self.call_op("Unsqueeze", name, np.array([1]))
            result = self.call_op("Conv", sequence, self.draw_sparse(2, 1, 2), self.draw_sparse(2), pads=[1, 0])
        return self.call_op("Flatten", result), 2 * width

    def add_concatenation(self, name, width):
        other, other_width = self.tensors[self.rng.integers(len(self.tensors))]
        if self.rng.random() < 0.5:
            return self.call_op("Concat", other, name, axis=-1), width + other_width
        return self.call_op("ml.FeatureVectorizer", other, name, inputdimensions=[2, width]), width + 2

    def add_grouped_operator(self, name, width):
        """Combine the columns in pairs."""
        pairs = self.call_op("Reshape", self.select_columns(name, width, 6), np.array([-1, 3, 2]))
        pairs = self.call_op("Transpose", pairs, perm=[0, 2, 1])
        op_type = self.rng.choice(["ReduceMax", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Softmax"])
        if op_type == "Softmax":
            return self.call_op("Flatten", self.call_op(op_type, pairs, axis=1)), 6
        return self.call_op(op_type, pairs, np.array([-2]), keepdims=0), 3

    def add_row_operator(self, name, width):
        match self.rng.integers(4):
            case 0:
                return self.call_op("CumSum", name, np.array(1)), width
            case 1:
                return self.call_op("TopK", name, np.array([1]), output_count=2), 1
            case 2:
                return self.call_op("Pad", name, np.array([0, 1, 0, 0]), np.float32(2)), width + 1
        return self.call_op("ml.Normalizer", self.call_op("Cosh", self.call_op("Tanh", name)), norm="L2"), width

    def add_lookup(self, name, width):
        indices = self.call_op("Cast", self.call_op("Less", name, np.float32(0)), to=7)
        if self.rng.random() < 0.5:
            return self.call_op("Flatten", self.call_op("ml.OneHotEncoder", indices, cats_int64s=[0, 1])), 2 * width
        return self.call_op("GatherND", self.draw_sparse(2, 2, 3), self.select_columns(indices, width, 2)), 3

    def add_trees(self, name, width):
        count = self.rng.integers(1, 4)
        forest = [trees.make_random_tree(self.rng, width, 2, trees.MODES[:4], stop=0.1) for _ in range(count)]
        self.nodes.append(trees.make_ensemble_node(forest, name, output := f"trees{len(self.nodes)}", targets=2))
        return output, 2

    def add_kernel(self, name, width):
        parameters = {
            "kernel_type": self.rng.choice(["LINEAR", "POLY", "RBF", "RBF", "SIGMOID"]),
            "kernel_params": [0.3, 0.5, 2.0],
            "support_vectors": self.draw_sparse(3 * width).tolist(),
            "coefficients": self.rng.normal(size=3).tolist(),
        }
        return self.call_op("ml.SVMRegressor", name, n_supports=3, rho=[0.4], **parameters), 1
