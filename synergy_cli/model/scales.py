"""The scales `log` and `logit`, computed from a model's output."""

from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Array, Floats
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.game import RoundingNoise
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import pb

MAX_EXPONENT = 700.0


@dataclass(frozen=True)
class AmplifiedNoise(RoundingNoise):
    """Rounding noise after a logarithm: an absolute error in the output p is divided by p, or by p(1 − p)."""

    output_floor: float = 0.0

    def compute_sigma(self, magnitude: Floats) -> Floats:
        amplified = self.output_floor * (1 + np.exp(np.minimum(magnitude, MAX_EXPONENT)))
        sigma: Floats = np.hypot(super().compute_sigma(magnitude), amplified + self.relative)
        return sigma


@dataclass(frozen=True)
class Transform:
    """log p, or log p − log(1 − p). Columns that sum to 1 use their actual sum in place of the 1."""

    scale: str
    sums_to_one: bool = False

    def validate_outputs(self, outputs: Array) -> None:
        """Raise SynergyError if no column of `outputs` [row, column] is within the scale's domain."""
        is_outside = (outputs < 0) | ((outputs > 1) & (self.scale == "logit"))
        if is_outside.any(axis=0).all():
            domain = "positive" if self.scale == "log" else "between 0 and 1"
            raise SynergyError(
                f"`scale: {self.scale}` needs an output that is {domain}, but the model gives "
                f"{outputs[is_outside][0]:.6g}. Set `scale` to output."
            )

    def amplify_noise(self, eps: float, output_eps: float, outputs: Array) -> RoundingNoise:
        """Return the noise on this scale. A probability computed as 1 − p has an absolute error near `output_eps`."""
        is_probability = self.scale == "logit" or bool(((outputs >= 0) & (outputs <= 1)).all())
        return AmplifiedNoise(eps, output_floor=output_eps / 4 if is_probability else 0)

    def transform_output(self, output: Array) -> Floats:
        """Convert `output` [point, column] to this scale, in float64."""
        output = output.astype(np.float64)
        if self.scale == "log":
            return np.log(output)
        total = output.sum(axis=1, keepdims=True) if self.sums_to_one else 1
        logits: Floats = np.log(output) - np.log(total - output)
        return logits

    def extend_graph(self, proto: pb.ModelProto) -> pb.ModelProto:
        """Return the graph followed by `transform_output`, so that it can be differentiated."""
        name = proto.graph.output[0].name
        extended = graphs.extract_subgraph(proto, [name])
        output = graphs.append_node(extended, "Cast", name, to=pb.TensorProto.DOUBLE)
        scores = graphs.append_node(extended, "Log", output)
        if self.scale == "logit":
            total: str | Array = np.array(1.0)
            if self.sums_to_one and graphs.get_opsets(extended)[""] >= 13:
                total = graphs.append_node(extended, "ReduceSum", output, np.array([-1], np.int64))
            elif self.sums_to_one:
                total = graphs.append_node(extended, "ReduceSum", output, axes=[-1])
            complement = graphs.append_node(extended, "Sub", total, output)
            scores = graphs.append_node(extended, "Sub", scores, graphs.append_node(extended, "Log", complement))
        return graphs.extract_subgraph(extended, [scores])
