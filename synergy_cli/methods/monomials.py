"""Monomials such as x₁¹⁰⁰x₂: parsing, formatting, and distribution by a method."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import combinations

from synergy_cli.core.errors import SynergyError
from synergy_cli.methods.base import BinaryMethod, GradientMethod, MethodOrder

SUPERSCRIPTS, SUBSCRIPTS, DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹", "₀₁₂₃₄₅₆₇₈₉", "0123456789"
FACTOR = re.compile(r"([^\W\d]++\d*+)(?:\^([1-9]\d{0,5})(?!\d))?[\s*·×]*")


def parse_monomial(text: str) -> dict[str, int]:
    """Feature → power, from x1^100*x2, x₁¹⁰⁰x₂, or just the powers: 100,1."""
    if re.fullmatch(r"[\d, ]+", text, re.ASCII):
        ascii_text = "*".join(f"x{index}^{power.strip()}" for index, power in enumerate(text.split(","), 1))
    else:
        ascii_text = re.sub(f"[{SUPERSCRIPTS}]+", r"^\g<0>", text.strip().replace("**", "^"))
        ascii_text = ascii_text.translate(str.maketrans(SUPERSCRIPTS + SUBSCRIPTS, 2 * DIGITS))
    if not ascii_text or FACTOR.sub("", ascii_text):
        raise SynergyError(
            f"'{text:.60}' is not a monomial. Write names with integer powers from 1 to 999999, "
            "such as x1^100*x2, or just the powers: 100,1."
        )
    powers: Counter[str] = Counter()
    for name, power in FACTOR.findall(ascii_text):
        powers[name] += int(power or 1)
    return dict(powers)


def format_monomial(powers: Mapping[str, int]) -> str:
    to_superscripts = str.maketrans(DIGITS, SUPERSCRIPTS)
    return "·".join(
        name + str(power).translate(to_superscripts) if power > 1 else name for name, power in powers.items()
    )


def distribute_monomial(method_order: MethodOrder, powers: Sequence[int]) -> dict[tuple[int, ...], Fraction]:
    """Set of indices → its fraction of the monomial. Every power is at least 1."""
    method, s, k = method_order.method, len(powers), method_order.order
    subsets = [members for t in range(1, min(s, k) + 1) for members in combinations(range(s), t)]
    if isinstance(method, GradientMethod):
        return {members: method.share(powers, members, k) for members in subsets}
    assert isinstance(method, BinaryMethod)
    return {members: method.share(s, len(members), k) for members in subsets}
