"""Reading a run record's `baseline`. For tabular inputs it has `columns`, and `data`, a hash or both."""

import math
from typing import Any

from synergy_cli.results.background import hash_rows

FLOAT32_RELATIVE_TOLERANCE = 2e-7


def get_column_names(baseline: Any) -> list[str]:
    """Empty unless the inputs are tabular."""
    return list(baseline.get("columns", ())) if isinstance(baseline, dict) else []


def get_columns(baseline: Any) -> dict[str, tuple[Any, ...]]:
    """Column → its values. Empty where the record has no rows."""
    if not get_column_names(baseline) or "data" not in baseline:
        return {}
    return dict(zip(baseline["columns"], zip(*baseline["data"], strict=True), strict=True))


def count_baseline_rows(baseline: Any) -> int:
    """0 unless the inputs are tabular."""
    return int(baseline.get("row_count") or len(baseline["data"])) if get_column_names(baseline) else 0


def is_background(baseline: Any) -> bool:
    return count_baseline_rows(baseline) > 1


def get_background_hashes(run: dict[str, Any]) -> list[str]:
    """The SHA-256 of each file that the background was read from."""
    return list(run.get("preparation", {}).get("background_sha256", ()))


def compare_baselines(first: Any, second: Any) -> bool | None:
    """Whether they are equal in their common columns, at float32 precision. None if that needs omitted rows."""
    if first == second:
        return True
    if not count_baseline_rows(first) or count_baseline_rows(first) != count_baseline_rows(second):
        return False
    first_columns, second_columns = get_columns(first), get_columns(second)
    if first_columns and second_columns:
        return all(
            all(map(_is_close, first_columns[name], second_columns[name], strict=True))
            for name in first_columns.keys() & second_columns.keys()
        )
    if set(first["columns"]) != set(second["columns"]):
        return None
    return _get_hash(first) == _get_hash(second)


def omit_background_rows(run: dict[str, Any]) -> dict[str, Any]:
    """Return the record as it is written without `embed_background`."""
    baseline = run["baseline"]
    if not is_background(baseline):
        return run
    summary = {"row_count": count_baseline_rows(baseline), "sha256": _get_hash(baseline)}
    return run | {
        "spec": run["spec"] | {"baseline": omit_inline_rows(run["spec"]["baseline"])},
        "baseline": {"columns": baseline["columns"], **summary},
    }


def omit_inline_rows(value: Any) -> Any:
    """Return a spec's `baseline` if it names files, and otherwise only its type."""
    items = value if isinstance(value, list) else [value]
    is_files = all(isinstance(item, str) and not item.lstrip().startswith(("[", "{")) for item in items)
    return value if is_files else f"<{type(value).__name__}>"


def _get_hash(baseline: dict[str, Any]) -> str:
    return str(baseline.get("sha256") or hash_rows(baseline["columns"], baseline["data"]))


def _is_close(first: Any, second: Any) -> bool:
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=FLOAT32_RELATIVE_TOLERANCE)
    return bool(first == second)
