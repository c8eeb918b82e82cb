"""The outcome of a check, as results store it."""

from typing import Any

from synergy_cli.spec.schema import Check


def describe_check(check: Check) -> str:
    if check.name:
        return check.name
    if names := check.never_interacts:
        return " never interacts with ".join(names) if len(names) == 2 else f"{names[0]} never interacts"
    sets = f"sets of {check.size}" if check.size else "interactions" if check.involving else "all sets"
    sets = " × ".join(check.features) if check.features else sets
    sets += f" with {' or '.join(check.involving)}" if check.involving else ""
    sets += " at any order" if check.any_order else ""
    measure = f"|{sets}|" if check.max_share is None else f"share of {sets}"
    return f"{check.over} {measure} ≤ {check.limit:g}"


def build_verdict(check: Check, group: str, status: str, value: float | None, message: str) -> dict[str, Any]:
    return {
        "name": describe_check(check),
        "subject": group,
        "status": status,
        "value": value,
        "limit": check.limit,
        "message": message,
    }
