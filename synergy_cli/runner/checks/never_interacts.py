"""The check `never_interacts`: a proof from the graph, or else a search for a counterexample."""

from typing import Any

import numpy as np

from synergy_cli.core.arrays import Ints, Tensors
from synergy_cli.core.errors import format_names
from synergy_cli.core.inputs import InputBatch
from synergy_cli.data.tabular.dataset import TabularDataset, to_json_rows
from synergy_cli.model.structure.counterexamples import Counterexample, CounterexampleSearch
from synergy_cli.model.structure.proofs import prove_interactions
from synergy_cli.runner.checks.verdicts import build_verdict
from synergy_cli.runner.job import Job
from synergy_cli.spec.schema import Check

MAX_SHOWN_COLUMNS = 40


class IndependenceCheck:
    """It sees every chunk's rows in the main process, whether they are explained or read from the journal."""

    def __init__(self, job: Job, check: Check) -> None:
        self.job, self.check, self.model = job, check, job.planner.model
        self.features = job.dataset.features or ()
        self.feature, *self.named_partners = map(self.features.index, check.never_interacts or ())
        # The predicted class varies by row, so the claim is about all classes.
        self.targets = job.planner.targets or tuple(range(len(self.model.columns)))
        self._search: CounterexampleSearch | None = None
        self._verdict: dict[str, Any] | None = None

    def observe_rows(self, inputs: InputBatch) -> None:
        if self._verdict or not len(inputs):
            return
        with np.errstate(all="ignore"):
            if self._search is None:
                if not len(partners := self._find_partners(inputs)):
                    self._verdict = self._build_verdict("passed", 0.0, "The graph proves it for every input.")
                    return
                self._search = CounterexampleSearch(self.model, inputs, self.feature, partners, self.targets)
            if counterexample := self._search.search_rows(inputs):
                self._verdict = self._describe_counterexample(counterexample)

    def get_verdict(self) -> dict[str, Any]:
        if self._verdict:
            return self._verdict
        if self._search is None:
            return self._build_verdict("undecided", None, "No row could be read.")
        partners = format_names(self.features[partner] for partner in self._search.partners)
        counterexample = self._search.search_inputs()
        self._verdict = (
            self._describe_counterexample(counterexample)
            if counterexample
            else self._build_verdict(
                "undecided",
                None,
                f"The graph doesn't rule out a synergy of {self.features[self.feature]} with {partners}, and a search "
                "found none above the model's rounding. To check these rows only, use `involving` and `max_abs`.",
            )
        )
        return self._verdict

    def _find_partners(self, inputs: InputBatch) -> Ints:
        """Return the features of the check that the graph doesn't separate from its first one."""
        partners = np.array(self.named_partners or np.delete(np.arange(len(self.features)), self.feature), int)
        return np.intersect1d(
            partners, prove_interactions(self.model, inputs, self.targets).find_partners(self.feature)
        )

    def _describe_counterexample(self, counterexample: Counterexample) -> dict[str, Any]:
        pair, target = (
            [self.features[self.feature], self.features[counterexample.partner]],
            self.model.columns[counterexample.target],
        )
        message = f"{' × '.join(pair)} has the synergy {counterexample.synergy:.4g} ± {counterexample.error:.2g}"
        message += f" for the target {target}" if len(self.model.columns) > 1 else ""
        details: dict[str, Any] = {
            "features": pair,
            "target": target,
            "synergy": counterexample.synergy,
            "error": counterexample.error,
        }
        if isinstance(dataset := self.job.dataset, TabularDataset):
            row, baseline = (
                self._name_values(points, dataset) for points in (counterexample.row, counterexample.baseline)
            )
            details |= {"row": row, "baseline": baseline}
            differing = [name for name in row if row[name] != baseline[name]]
            shared = _format_values(row, [name for name in row if row[name] == baseline[name]])
            message += ", by onnxruntime.\nrow: " if self.model.session else ".\nrow: "
            message += f"{_format_values(row, differing)}\nbaseline: {_format_values(baseline, differing)}"
            message += f"\nboth: {shared}" if shared else ""
        else:
            message += "."
        return self._build_verdict("failed", abs(counterexample.synergy), message) | {"counterexample": details}

    @staticmethod
    def _name_values(point: Tensors, dataset: TabularDataset) -> dict[str, Any]:
        return dict(zip(dataset.layout.names, to_json_rows(point)[0], strict=True))

    def _build_verdict(self, status: str, value: float | None, message: str) -> dict[str, Any]:
        return build_verdict(self.check, f"scale {self.model.scale}", status, value, message)


def _format_values(values: dict[str, Any], names: list[str]) -> str:
    texts = (f"{name} = {'NaN' if values[name] is None else repr(values[name])}" for name in names)
    return format_names(texts, MAX_SHOWN_COLUMNS)
