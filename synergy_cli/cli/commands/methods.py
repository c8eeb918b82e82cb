from collections.abc import Sequence
from fractions import Fraction
from math import comb
from typing import Annotated, Any

import typer

from synergy_cli.cli.display import print_json, print_table
from synergy_cli.cli.options import FormatOption
from synergy_cli.core.errors import SynergyError
from synergy_cli.methods.base import Axiom, BinaryMethod, GradientMethod, Method, MethodOrder
from synergy_cli.methods.monomials import distribute_monomial, format_monomial, parse_monomial
from synergy_cli.methods.registry import METHODS, find_method

MAX_ORDER, MAX_SIZE, MAX_SETS = 12, 1000, 5000
MAX_FRACTION_LENGTH = 15
LEGEND = """\
Every method is linear and symmetric, and gives a null feature nothing. They differ in:
  completeness              the values add up to the prediction minus the baseline's
  baseline test             a synergy of up to k features goes whole to its own set
  interaction distribution  so does that, and a larger synergy goes only to sets of size k
At k = n, a method that passes the baseline test gives just the synergies, and keeps all three.
Twins agree where the model is linear in each feature alone.
Cost is model calls for a row of n features at order k; a path is gradients along one line.
Trees and sampling avoid the 2ⁿ: `synergy run --dry-run` gives the cost of a real job."""

Name = Annotated[str | None, typer.Argument(metavar="[NAME]", help="One method.")]
Order = Annotated[int | None, typer.Option("--order", "-k", min=1, max=MAX_ORDER, help="The order. Default: 2.")]
Size = Annotated[int | None, typer.Option(min=1, max=MAX_SIZE, help="Distribute a synergy of this many features.")]
Monomial = Annotated[str | None, typer.Option(help="Distribute a monomial: x1^100*x2, or its powers, 100,1.")]


def run_command(
    name: Name = None, order: Order = None, size: Size = None, monomial: Monomial = None, format: FormatOption = "table"
) -> None:
    """List the methods and their axioms, or show how one distributes a synergy.

    Example: synergy methods integrated-hessian --order 2 --monomial "x1^100*x2"
    """
    if name is None:
        if order or size or monomial:
            raise SynergyError("Name the method to show, as in: synergy methods shapley-taylor --size 4")
        records = [_describe_method(method) for method in METHODS.values()]
        (print_json if format == "json" else _print_catalog)(records)
        return
    method = find_method(name)
    order = method.fixed_order or order or 2
    record = _describe_method(method) | {"order": order}
    if size or monomial is None:
        record["synergies"] = [_distribute_synergy(method, s, order) for s in ([size] if size else range(1, order + 4))]
    if monomial is None and isinstance(method, GradientMethod) and not size and order <= 3:
        monomial = "100" + ",1" * order
    if monomial is not None:
        record["monomial"] = _distribute_monomial(MethodOrder(method, order), parse_monomial(monomial))
    (print_json if format == "json" else _print_method)(record)


def _describe_method(method: Method) -> dict[str, Any]:
    pairs = [(item.name, item.binary_counterpart.name) for item in METHODS.values() if isinstance(item, GradientMethod)]
    counterparts = dict(pairs) | {binary: gradient for gradient, binary in pairs}
    return {
        "name": method.name,
        "family": "binary" if isinstance(method, BinaryMethod) else "gradient",
        "summary": method.summary,
        "only_order": method.fixed_order,
        "axioms": {axiom: axiom in method.axioms for axiom in Axiom},
        "twin": counterparts.get(method.name),
        "shapiq_index": method.shapiq_index if isinstance(method, BinaryMethod) else None,
        "cost": method.cost,
        "citation": method.citation,
    }


def _format_axioms(axioms: dict[str, bool]) -> dict[str, str]:
    return {axiom: "yes" if is_satisfied else "no" for axiom, is_satisfied in axioms.items()}


def _describe_fraction(fraction: Fraction) -> dict[str, Any]:
    return {"fraction": str(fraction), "value": float(fraction)}


def _distribute_synergy(method: Method, s: int, order: int) -> dict[str, Any]:
    """Distribute a synergy of s features to sets of t. A gradient method treats x₁x₂…xₛ like its binary counterpart."""
    binary_method = method.binary_counterpart if isinstance(method, GradientMethod) else method
    assert isinstance(binary_method, BinaryMethod)
    weights = {t: binary_method.share(s, t, order) for t in range(1, min(s, order) + 1)}
    return {
        "size": s,
        "shares": [{"set_size": t, "sets": comb(s, t), **_describe_fraction(weight)} for t, weight in weights.items()],
        "total": _describe_fraction(sum((comb(s, t) * weight for t, weight in weights.items()), Fraction(0))),
    }


def _distribute_monomial(method_order: MethodOrder, powers: dict[str, int]) -> dict[str, Any]:
    names = list(powers)
    if sum(comb(len(names), size) for size in range(1, method_order.order + 1)) > MAX_SETS:
        raise SynergyError(
            f"--monomial has {len(names)} features, and so over {MAX_SETS:,} sets at order {method_order.order}. "
            "Use fewer features or a lower --order, or --size instead of --monomial."
        )
    weights = distribute_monomial(method_order, list(powers.values()))
    return {
        "powers": powers,
        "shares": [
            {"features": [names[index] for index in members], **_describe_fraction(weight)}
            for members, weight in weights.items()
        ],
        "total": _describe_fraction(sum(weights.values(), Fraction(0))),
    }


def _print_catalog(records: Sequence[dict[str, Any]]) -> None:
    for family in ("binary", "gradient"):
        rows = [
            [record["name"], *_format_axioms(record["axioms"]).values(), record["cost"]]
            for record in records
            if record["family"] == family
        ]
        print_table([f"{family} method", *Axiom, "cost"], rows)
        print()
    citations = list(dict.fromkeys(record["citation"] for record in records))
    rows = []
    for record in records:
        counterpart = f" Twin: {record['twin']}." if record["twin"] else ""
        rows.append([record["name"], f"{record['summary']}{counterpart} [{citations.index(record['citation']) + 1}]"])
    print_table(["method", "what it does"], rows)
    print(f"\n{LEGEND}\n")
    print_table(["", ""], [[f"[{number}]", citation] for number, citation in enumerate(citations, 1)])


def _print_method(record: dict[str, Any]) -> None:
    order = record["order"]
    properties = [
        (record["name"], record["summary"]),
        ("family", record["family"]),
        ("order", f"always {order}" if record["only_order"] else "any"),
        *_format_axioms(record["axioms"]).items(),
        ("twin", record["twin"]),
        ("in shapiq", record["shapiq_index"]),
        ("cost", record["cost"]),
        ("source", record["citation"]),
    ]
    print_table(["", ""], [(name, value) for name, value in properties if value])
    if synergies := record.get("synergies"):
        term = "a synergy of s features" if record["family"] == "binary" else "the product of s features"
        print(f"\nAt order {order}, each set inside {term} gets this part of it:")
        max_size = len(synergies[-1]["shares"])
        header = ["s", *(f"set of {size}" for size in range(1, max_size + 1)), "in all"]
        rows = []
        for synergy in synergies:
            padding = [""] * (max_size - len(synergy["shares"]))
            weights = map(_format_fraction, synergy["shares"])
            rows.append([synergy["size"], *weights, *padding, _format_fraction(synergy["total"])])
        print_table(header, rows, right_aligned=header)
    if monomial := record.get("monomial"):
        print(f"\nAt order {order}, it shares out {format_monomial(monomial['powers'])} so:")
        entries = [
            *((" × ".join(item["features"]), item) for item in monomial["shares"]),
            ("in all", monomial["total"]),
        ]
        rows = [[name, f"{weight['value']:.4g}", weight["fraction"]] for name, weight in entries]
        print_table(["set", "share", "exactly"], rows, right_aligned=["share", "exactly"])


def _format_fraction(number: dict[str, Any]) -> str:
    fraction: str = number["fraction"]
    return fraction if len(fraction) <= MAX_FRACTION_LENGTH else f"{number['value']:.4g}"
