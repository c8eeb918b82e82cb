"""The spec's `checks` on a decomposition, which must hold for all rows and for each segment."""

from collections.abc import Iterator, Sequence
from typing import Any

from synergy_cli.core.errors import SynergyError
from synergy_cli.core.formatting import format_count
from synergy_cli.runner.job import Job, validate_feature
from synergy_cli.spec.decomposition import DecompositionCheck

MAX_REPORTED_TERMS = 5


def describe_check(check: DecompositionCheck) -> str:
    direction, statistic = check.limit_key.split("_", 1)
    scope = "" if statistic == "h2_total" else " of any feature" if statistic == "h2" else " of any interaction"
    if check.size:
        scope = f" of any set of {check.size}"
    if check.involving:
        scope = (
            f" of {' or '.join(check.involving)}"
            if statistic == "h2"
            else f"{scope} with {' or '.join(check.involving)}"
        )
    if check.features:
        scope = f" of {' × '.join(check.features)}"
    return check.name or f"{statistic}{scope} {'≤' if direction == 'max' else '≥'} {getattr(check, check.limit_key):g}"


def validate_checks(job: Job, checks: Sequence[DecompositionCheck], order: int) -> None:
    """Raise SynergyError for a check that would pass vacuously."""
    for check in checks:
        for name in check.features or check.involving or ():
            validate_feature("checks", name, job.dataset.features or (), job.dataset.fixed)
        size = len(set(check.features or ())) or check.size or (1 if check.max_variance_share is None else 2)
        if size > order:
            raise SynergyError(
                f"The check '{describe_check(check)}' is about sets of {size}, but the largest here have {order}. "
                "Raise `order`, or change the check."
            )


def _iter_terms(check: DecompositionCheck, document: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
    """Yield the name, value and error of everything that `check` limits."""
    statistic = check.limit_key.split("_", 1)[1]
    features = [entry | {"features": [entry["name"]]} for entry in document["features"]]
    entries = features if statistic == "h2" else document["sets"]
    if statistic == "h2_total":
        entries = [document | {"features": ["the model"]}]
    elif check.features:
        entries = [entry for entry in features + document["sets"] if set(entry["features"]) == set(check.features)]
    for entry in entries:
        if check.size in (None, len(entry["features"])) and set(check.involving or entry["features"]) & set(
            entry["features"]
        ):
            yield " × ".join(entry["features"]), entry[statistic], entry[f"{statistic}_error"]


def _bound_omitted_sets(check: DecompositionCheck, document: dict[str, Any]) -> float:
    if check.max_variance_share is None or check.features:
        return 0.0
    bounds = [item["max_omitted_share"] for item in document["orders"] if check.size in (None, item["size"])]
    bound: float = float("inf") if None in bounds else max(bounds)
    entries = [entry for entry in document["features"] if entry["name"] in (check.involving or [entry["name"]])]
    return bound if any(entry["h2"] or entry["h2_error"] for entry in entries) else 0.0


def evaluate_check(
    check: DecompositionCheck, document: dict[str, Any], population_name: str, failed_count: int
) -> dict[str, Any]:
    """Return the verdict: failed if a value is past the limit by more than its error, and undecided if it may be."""
    limit, sign = getattr(check, check.limit_key), 1 if check.limit_key.startswith("max") else -1
    verdict = {"name": describe_check(check), "subject": population_name, "limit": limit}
    if "skipped" in document:
        return verdict | {"status": "undecided", "value": None, "message": document["skipped"]}
    terms = sorted(_iter_terms(check, document), key=lambda term: -sign * term[1]) or [("", 0.0, 0.0)]
    violations = [term for term in terms if sign * (term[1] - limit) + term[2] > 0]
    details = "".join(f"\n{name}: {value:.4g} ± {error:.2g}" for name, value, error in violations[:MAX_REPORTED_TERMS])
    summary = (
        f"It is {terms[0][1]:.4g} ± {terms[0][2]:.2g} over {format_count(document['sampling']['rows_used'], 'row')}"
    )
    status, message = "undecided", f"{summary}."
    if any(sign * (value - limit) > error for _, value, error in violations):
        status, message = "failed", f"{summary}, past {limit:g}.{details}"
    elif violations:
        message = f"{summary}, and the errors allow a value past {limit:g}. Use more rows, or raise `budget`.{details}"
    elif sign > 0 and _bound_omitted_sets(check, document) > limit:
        message = f"{summary}, but a set that was not computed may be past {limit:g}. Raise `top`, or remove `sets`."
    elif failed_count:
        message = f"{summary}, but {failed_count:,} more failed. Correct them."
    else:
        status = "passed"
    return verdict | {"status": status, "value": terms[0][1], "message": message}
