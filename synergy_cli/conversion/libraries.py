"""The gradient boosting libraries. Each one's module imports it, and so is imported only for its models."""

import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from synergy_cli.conversion.booster import Booster
from synergy_cli.conversion.histogram_model import HistogramModel
from synergy_cli.core.errors import SynergyError, import_optional

BOOSTER_CLASSES = {"xgboost": "XGBoostModel", "lightgbm": "LightGBMModel", "catboost": "CatBoostModel"}
FILE_SIGNATURES = {
    "catboost": re.compile(rb'CBM1|\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"'),
    "xgboost": re.compile(rb'\s*\{\s*"learner"|\{[Lil].{1,8}learner', re.DOTALL),
    "lightgbm": re.compile(rb"tree\r?\n"),
}


def find_booster(estimator: Any) -> Booster | None:
    """Return the adapter for `estimator`, or None if it is not from a gradient boosting library."""
    if type(estimator).__name__.startswith("HistGradientBoosting") and hasattr(estimator, "_predictors"):
        return HistogramModel(estimator)
    libraries = (cls.__module__.partition(".")[0] for cls in type(estimator).__mro__)
    if (library := next((name for name in libraries if name in BOOSTER_CLASSES), None)) is None:
        return None
    if not getattr(estimator, "__sklearn_is_fitted__", lambda: True)():
        raise SynergyError(f"The {type(estimator).__name__} is not fitted. Call its `fit` first.")
    booster: Booster = resolve_name(f"synergy_cli.conversion.{library}_model:{BOOSTER_CLASSES[library]}")(estimator)
    return booster


def load_booster_file(path: Path) -> Any:
    """Load a library's own model file, identified by its first bytes."""
    if not path.is_file():
        raise SynergyError(f"The model {path} doesn't exist or is not a file. Give the path of a booster's model file.")
    with path.open("rb") as stream:
        start = stream.read(256)
    if (library := next((name for name, pattern in FILE_SIGNATURES.items() if pattern.match(start)), None)) is None:
        raise SynergyError(
            f"{path} is not an XGBoost (.json, .ubj), LightGBM (.txt) or CatBoost (.cbm, .json) model file. Save the "
            "model with its `save_model`. A pickle is never loaded, as it can run code: pass its model to `explain()`."
        )
    import_optional(library, "convert")
    try:
        return resolve_name(f"synergy_cli.conversion.{library}_model:load_file")(path)
    except Exception as error:  # the libraries' errors share no narrower base
        raise SynergyError(f"{library} can't load {path}: {format_error(error)} Save the model again.") from None


def format_error(error: Exception) -> str:
    """Return the first line of another library's error, as a sentence."""
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return re.sub(r"^(\[[\d:]+\] )?\S+\.(cc|cpp|h):\d+: ", "", line)[:300].rstrip(". ") + "."
