"""The loop over chunks: read, explain on all cores, journal, and yield in row order."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.core.errors import SynergyError
from synergy_cli.core.formatting import format_count, format_row_label
from synergy_cli.core.parallel import map_ordered
from synergy_cli.data.dataset import Chunk
from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.results.block import ResultBatch
from synergy_cli.results.input_values import InputRows
from synergy_cli.runner.checks import evaluation
from synergy_cli.runner.chunk_runner import ChunkRunner
from synergy_cli.runner.chunking import PlannedChunk, iter_planned_chunks
from synergy_cli.runner.job import Job
from synergy_cli.runner.journal import Journal, lock_output, open_journal
from synergy_cli.runner.paths import PathAliases
from synergy_cli.runner.provenance import RunMetadata
from synergy_cli.runner.sink import OutputSink
from synergy_cli.runner.task import ChunkExecutor, ChunkResult, process_chunk
from synergy_cli.runner.verification import RowVerifier

MAX_LOGGED_FAILURES = 10
MAX_COUNTED_HINTS, MAX_SHOWN_HINTS = 1000, 3
DEFAULT_HINT = "Raise `budget` for smaller errors."

log = logging.getLogger(__name__)


class Runner(ChunkRunner):
    """One pass that explains the rows of a job."""

    def __init__(self, job: Job, added_prefixes: Mapping[str, str]) -> None:
        evaluation.validate_checks(job)
        super().__init__(job)
        self.run_metadata = RunMetadata(job, PathAliases(added_prefixes))
        self.check_aggregator = evaluation.CheckAggregator(job)
        self.failed_row_count = self.unconverged_count = 0
        self._hint_counts: Counter[str] = Counter()

    @property
    def is_resumable(self) -> bool:
        """A pipe can't be read again, and a Python function has no hash to compare."""
        return self.job.file is not None and not self.job.dataset.is_single_pass

    def count_rows(self) -> None:
        self.total_row_count = self.job.dataset.count_rows()

    def get_verdicts(self) -> list[dict[str, Any]]:
        return list(self.run_metadata.aliases.restore_paths(self.check_aggregator.get_verdicts(self.failed_row_count)))

    @contextmanager
    def open_batches(self, sink: OutputSink | None) -> Iterator[Iterator[ResultBatch]]:
        """Yield an iterator of the results. The journal is deleted only if the `with` block succeeds."""
        spec, path = self.job.spec, sink.journal_path if sink else None
        if spec.resume and not (path and self.is_resumable):
            raise SynergyError("--resume needs `out`, and the model and inputs as files. Give them, or leave it out.")
        with ExitStack() as stack:
            journal = None
            if path:
                stack.enter_context(lock_output(path))
                if self.is_resumable:
                    journal = stack.enter_context(open_journal(path, self.run_metadata.get_fingerprint(), spec.resume))
            yield self._iter_batches(stack.enter_context(self._open_executor()), journal)
        self._report_outcome()

    def run_single_chunk(self, chunk: PlannedChunk) -> ResultBatch:
        """Explain the job's only chunk in this thread, in place of `open_batches`."""
        self._pending_chunks.append(chunk)
        batch = self._record_chunk_result(process_chunk(self.job.planner, chunk))
        self._report_outcome()
        return batch

    def _iter_batches(self, executor: ChunkExecutor, journal: Journal | None) -> Iterator[ResultBatch]:
        """Writers publish only after this has ended, so an exception here keeps the previous output."""
        dataset = self.job.dataset
        verifier = RowVerifier(len(self.job.spec.method), len(dataset.sources))
        chunks = self._track_pending(iter_planned_chunks(self.job, verifier.record_rows(dataset.iter_chunks())))
        for chunk in chunks if journal else ():
            if not (result := journal and journal.read_chunk_result(chunk)):
                chunks = chain([chunk], chunks)
                break
            verifier.verify_rows(result.batch.metadata)
            self.resumed_row_count += len(chunk)
            yield self._record_chunk_result(result)
        if self.resumed_row_count:
            log.warning(f"Resuming after {self.resumed_row_count:,} rows.")
        for result in map_ordered(executor.submit, chunks, 0 if dataset.is_streaming else executor.max_pending):
            verifier.verify_rows(result.batch.metadata)
            if journal:
                journal.append_chunk_result(self._pending_chunks[0], result)
            yield self._record_chunk_result(result)
        verifier.verify_complete()
        if journal:
            journal.sync_to_disk()

    def _record_chunk_result(self, result: ChunkResult) -> ResultBatch:
        self.check_aggregator.observe_rows(self._pending_chunks[0].inputs)
        chunk, metadata = self._pending_chunks[0], result.batch.metadata
        self._complete_chunk()
        self.check_aggregator.add_statistics(result.check_statistics)
        if (metadata["status"] != "ok").any():
            self._count_unconverged(metadata.filter(status="unconverged")["message"])
            self._log_failures(metadata.filter(status="failed"))
        return replace(self.run_metadata.aliases.restore_batch_paths(result.batch), inputs=self._get_input_rows(chunk))

    def _get_input_rows(self, chunk: Chunk) -> InputRows | None:
        if not isinstance(dataset := self.job.dataset, TabularDataset):
            return None
        sources = None
        if len(dataset.sources) > 1:
            names, indices = np.unique(chunk.keys.sources[chunk.keys.is_valid], return_inverse=True)
            sources = np.array(self.run_metadata.aliases.restore_paths(names.tolist()), object)[indices]
        return InputRows(dataset.describer, dataset.layout.names, chunk.inputs.rows, chunk.inputs.positions, sources)

    def _count_unconverged(self, hints: pl.Series) -> None:
        self.unconverged_count += len(hints)
        for hint in hints.fill_null(DEFAULT_HINT):
            # A hint may contain a row's values, so the number of distinct hints is bounded.
            if hint in self._hint_counts or len(self._hint_counts) < MAX_COUNTED_HINTS:
                self._hint_counts[hint] += 1

    def _log_failures(self, metadata: pl.DataFrame) -> None:
        failed_rows = metadata.unique(["source", "row"], keep="first", maintain_order=True)
        logged_rows = failed_rows.head(max(MAX_LOGGED_FAILURES - self.failed_row_count, 0))
        for row, row_id, source, message in logged_rows.select("row", "id", "source", "message").iter_rows():
            log.warning(message if row is None else f"{format_row_label(row, row_id, source)} failed. {message}")
        self.failed_row_count += len(failed_rows)

    def _report_outcome(self) -> None:
        spec = self.job.spec
        if self.failed_row_count:
            log.warning(
                f"{self.failed_row_count:,} of {self.row_count:,} rows failed. "
                "They have the status `failed` and no values."
            )
        if self.unconverged_count:
            hints = [
                hint if count == self.unconverged_count else f"For {count:,} of them: {hint}"
                for hint, count in self._hint_counts.most_common(MAX_SHOWN_HINTS)
            ]
            log.warning(
                f"{format_count(self.unconverged_count, 'explanation')} didn't reach the tolerance, and got the "
                f"status `unconverged`. The errors still hold. {' '.join(hints)}"
            )
        if spec.junit or spec.markdown:
            from synergy_cli.runner.checks.reporters import write_reports

            write_reports(spec, self.get_verdicts())
