"""Which features of a model act together, and by how much."""

from importlib import import_module
from typing import TYPE_CHECKING

from synergy_cli.core.errors import SynergyError
from synergy_cli.version import __version__

if TYPE_CHECKING:
    from synergy_cli.api import Decomposition, Explainer, Result, decompose, explain, read_decomposition, read_result

__all__ = [
    "Decomposition",
    "Explainer",
    "Result",
    "SynergyError",
    "__version__",
    "decompose",
    "explain",
    "read_decomposition",
    "read_result",
]


def __getattr__(name: str) -> object:
    # Imported late, so that `synergy --help` doesn't pay for numpy and onnxruntime.
    if name in __all__:
        return getattr(import_module("synergy_cli.api"), name)
    raise AttributeError(name)
