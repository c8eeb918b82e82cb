"""The engines, in order of preference. Each is imported only when a plan needs it."""

from synergy_cli.methods.base import BinaryMethod, GradientMethod, Method

ENGINES: dict[str, tuple[type[Method], str]] = {
    "tree": (BinaryMethod, "synergy_cli.engines.tree.engine:TreeEngine"),
    "terms": (BinaryMethod, "synergy_cli.engines.terms.engine:TermsEngine"),
    "exact": (BinaryMethod, "synergy_cli.engines.exact.engine:ExactEngine"),
    "sampled": (BinaryMethod, "synergy_cli.engines.sampled.engine:SampledEngine"),
    "path": (GradientMethod, "synergy_cli.engines.path.engine:PathEngine"),
}
"""Name → the family of methods that it computes, and its class."""
