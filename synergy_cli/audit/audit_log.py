"""Collects the comparisons of all audit cases, and the reason for each skipped test."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from synergy_cli.audit.axiom_tests import AXIOM_TESTS, SHARE_RULE_TEST, TAYLOR_TEST
from synergy_cli.audit.comparison import AxiomComparison, AxiomResult, aggregate_comparisons
from synergy_cli.core.errors import SynergyError
from synergy_cli.methods.base import Axiom, BinaryMethod, Method

ALL_TESTS = "all"


class AuditLog:
    def __init__(self, scope: str, methods: Sequence[Method]) -> None:
        self.scope, self.methods = scope, methods
        self.notes: list[str] = []
        self._comparisons: dict[tuple[str, str], list[AxiomComparison]] = defaultdict(list)
        self._skip_reasons: dict[tuple[str, str], list[str]] = defaultdict(list)

    def group_methods(self) -> list[list[Method]]:
        """Group the methods that run together. Binary methods share their model calls."""
        binary_methods: list[Method] = [method for method in self.methods if isinstance(method, BinaryMethod)]
        groups = [[method] for method in self.methods if method not in binary_methods]
        return [binary_methods, *groups] if binary_methods else groups

    def run_test(
        self, methods: Sequence[Method], test: str, case_name: str, comparisons: Iterable[AxiomComparison]
    ) -> None:
        """Consume the lazy `comparisons`. If an engine rejects the case, the test is skipped, not failed."""
        try:
            for comparison in comparisons:
                self._comparisons[comparison.method, test].append(comparison)
        except SynergyError as error:
            self.skip_test(methods, test, f"On {case_name}: {error}")

    def skip_test(self, methods: Sequence[Method], test: str, reason: str) -> None:
        for method in methods:
            self._skip_reasons[method.name, test].append(reason)

    def list_results(self) -> list[AxiomResult]:
        return [result for method in self.methods for result in self._iter_method_results(method.name)]

    def _iter_method_results(self, method: str) -> Iterator[AxiomResult]:
        for test in (ALL_TESTS, *AXIOM_TESTS, SHARE_RULE_TEST, TAYLOR_TEST):
            if comparisons := self._comparisons[method, test]:
                yield aggregate_comparisons(self.scope, test, comparisons)
            if reasons := self._skip_reasons[method, test]:
                suffix = f" ({len(reasons) - 1} more skipped too.)" if len(reasons) > 1 else ""
                yield AxiomResult(self.scope, method, test, "skipped", detail=reasons[0] + suffix)
            elif not comparisons and test in list(Axiom) and self._comparisons[method, Axiom.COMPLETENESS]:
                yield AxiomResult(self.scope, method, test, "skipped", detail="At order 1 it asks nothing.")
