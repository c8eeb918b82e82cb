"""Finding the scores before a graph's final link: a sigmoid, a softmax or an exponential."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise, product

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.analysis.link_tail import LinkTail, iter_tails, iter_tree_tails, iter_unfused_graphs
from synergy_cli.model.batching import open_batched, open_unmodified
from synergy_cli.model.links import (
    LINKS,
    LOG_ODDS,
    LOGIT,
    NO_COLUMN,
    UNNORMALIZED,
    Link,
    Readout,
    compute_fractions,
    compute_l1_fractions,
    compute_sigmoid,
    create_isolation_link,
)
from synergy_cli.model.session import Session, open_subgraph

TRIAL_RANGES = (3, 3, 3, 3, 3, 3, 10, 10)
"""Each trial draws its margins within ± this. exp(10) still fits a float16."""
SATURATED_MARGIN = 40.0


@dataclass(frozen=True)
class LinkedColumns:
    """The output columns that one link computes from a range of raw columns."""

    link: Link
    raw_columns: slice
    link_columns: Ints
    output_columns: Ints

    @property
    def is_two_class_softmax(self) -> bool:
        return self.link.is_softmax and self.raw_columns.stop - self.raw_columns.start == 2


@dataclass(frozen=True)
class Margin:
    session: Session
    """Its one output holds the raw scores."""
    reference: Session
    """The same without rewriting or batching; see `open_batched`."""
    column_groups: tuple[LinkedColumns, ...]
    readout: Readout

    @property
    def unit(self) -> str:
        units = {LOG_ODDS if group.is_two_class_softmax else group.link.unit for group in self.column_groups}
        return units.pop() if len(units) == 1 else LOGIT

    @property
    def elementwise_link(self) -> Link | None:
        """The link, if each output column depends only on the margin of the same column."""
        links = [group.link for group in self.column_groups]
        is_uniform = links[0].is_elementwise and all(link.function is links[0].function for link in links)
        return links[0] if is_uniform else None

    @property
    def has_classes(self) -> bool:
        """Whether the output columns are known to be mutually exclusive classes."""
        readout, link = self.readout, self.column_groups[0].link
        if link.is_elementwise:
            is_one_score = len(readout.columns) == 2 and readout.columns[0] == readout.columns[1]
            return is_one_score and link.function is compute_sigmoid and readout.weights.sum() == 0
        return len(self.column_groups) == 1 and len(readout.columns) == readout.raw_width

    def compute_output(self, raw: Floats) -> Floats:
        """[point, raw column] → the model's output [point, output column]."""
        if len(self.column_groups) == 1 and self.readout.is_identity:
            return self.column_groups[0].link.compute_output(raw)  # This holds at any width.
        output = np.empty((len(raw), len(self.readout.columns)))
        for group in self.column_groups:
            linked = group.link.compute_output(raw[:, group.raw_columns])
            output[:, group.output_columns] = linked[:, group.link_columns]
        return output


@dataclass(frozen=True)
class LinkAnalysis:
    margin: Margin | None = None
    tail: LinkTail | None = None
    """Set for the margin of a sigmoid, softmax or exponential, and for a mean of probabilities."""
    sums_to_one: bool = False


def analyze_link(original: Session, validation_inputs: Tensors, expected: Array) -> LinkAnalysis:
    """Identify the link of a graph whose only output is `expected` on `validation_inputs`."""
    mean_of_probabilities = LinkAnalysis()
    for proto in iter_unfused_graphs(original.proto):
        for tail in chain(iter_tails(proto), iter_tree_tails(proto)):
            with suppress(SynergyError), np.errstate(all="ignore"):
                analysis = _analyze_tail(tail, validation_inputs, original.providers)
                if margin := analysis.margin:
                    raw = margin.reference.run(validation_inputs)[0].astype(np.float64)
                    if match_within_kernel_error(margin.compute_output(raw), expected).all():
                        return analysis
                elif analysis.tail and not mean_of_probabilities.tail:
                    outputs = Session(proto, original.providers, optimize=False).run(validation_inputs)[0]
                    if match_within_kernel_error(outputs, expected).all():
                        mean_of_probabilities = analysis
        if mean_of_probabilities.tail:
            break
    return mean_of_probabilities


def match_within_kernel_error(computed: Floats, actual: Array) -> Bools:
    """Return where `computed` equals the graph's `actual` output, within the approximation error of its kernels."""
    relative, absolute = (2e-2, 2e-3) if actual.dtype == np.float16 else (1e-4, 2e-6)
    rounded = computed.astype(actual.dtype)  # An exponential overflows where the graph's does.
    matches: Bools = np.isclose(rounded, actual, rtol=relative, atol=absolute, equal_nan=True)
    return matches


def _analyze_tail(tail: LinkTail, validation_inputs: Tensors, providers: Sequence[str]) -> LinkAnalysis:
    margin_graph = tail.build_margin_graph()
    session, reference = open_batched(open_unmodified(margin_graph, validation_inputs, providers), validation_inputs)
    row_count = reference.fixed_batch_size or 2
    is_single_argument = [reference.proto.graph.output[0].name] == list(tail.arguments)
    arguments = reference if is_single_argument else open_subgraph(margin_graph, tail.arguments, optimize=False)
    examples = arguments.run_raw(take_rows(validation_inputs, np.zeros(row_count, int)))
    boundaries = np.cumsum([0, *(item.size // row_count for item in examples)]).tolist()

    raw = _draw_margins(boundaries[-1], examples[0].dtype)
    raw = abs(raw) if tail.tree_link_op == "Div" else raw  # A sum near 0 would amplify rounding.
    output = tail.evaluate(examples, row_count, raw)
    if tail.tree_link_op:
        if not (groups := _identify_links(raw, output, boundaries, [_fit_tree_link(tail.tree_link_op, raw, output)])):
            return LinkAnalysis()
        return LinkAnalysis(Margin(session, reference, groups, _build_readout(groups, raw.shape[1])))
    sums_to_one = output.shape[1] > 1 and bool(match_within_kernel_error(np.ones(1), output.sum(axis=1)).all())
    if groups := _identify_links(raw, output, boundaries, LINKS):
        margin = Margin(session, reference, groups, _build_readout(groups, raw.shape[1]))
        return LinkAnalysis(margin, tail, sums_to_one)
    saturated = tail.evaluate(examples, row_count, np.outer([-1, 1], np.full(raw.shape[1], SATURATED_MARGIN)))
    spans_unit_interval = match_within_kernel_error(np.array([[0.0], [1.0]]), np.sort(saturated, axis=0)).all()
    is_probability = ((output >= -1e-6) & (output <= 1 + 1e-6)).all() and (sums_to_one or spans_unit_interval)
    return LinkAnalysis(None, tail, sums_to_one) if is_probability and raw.shape[1] > 1 else LinkAnalysis()


def _fit_tree_link(op_type: str, raw: Floats, output: Array) -> Link:
    if op_type == "Pow":
        trial = raw[:, 0].argmin()
        return create_isolation_link(float(output[trial, 0] + 2.0 ** raw[trial, 0]))
    return Link(compute_fractions if op_type == "Div" else compute_l1_fractions, UNNORMALIZED)


def _draw_margins(width: int, dtype: np.dtype) -> Floats:
    """Return [trial, raw column]: random margins that are exactly representable in `dtype`."""
    raw = np.random.default_rng(0).uniform(-1, 1, (len(TRIAL_RANGES), width))
    if width > 1:
        # AdaBoost's zero guard truncates the sum of exponentials, which real AdaBoost scores keep above 1.
        raw[raw.max(axis=1) < 0] *= -1
    margins: Floats = (raw * np.array(TRIAL_RANGES)[:, None]).astype(dtype).astype(np.float64)
    return margins


def _identify_links(
    raw: Floats, output: Array, boundaries: list[int], links: Sequence[Link]
) -> tuple[LinkedColumns, ...]:
    """Match every output column to a link of all raw columns, or of one argument's. Return () on failure."""
    spans = dict.fromkeys([(0, boundaries[-1]), *pairwise(boundaries)])
    remaining, groups = np.arange(output.shape[1]), []
    for (start, stop), link in product(spans, links):
        if len(remaining) and (link.is_elementwise or stop - start > 1):
            pairs = list(_match_columns(link.compute_output(raw[:, start:stop]), output[:, remaining]))
            if pairs:
                matched, link_columns = np.array(pairs).T
                groups.append(LinkedColumns(link, slice(start, stop), link_columns, remaining[matched]))
                remaining = np.delete(remaining, matched)
    return () if len(remaining) else tuple(groups)


def _match_columns(linked: Floats, output: Array) -> Iterator[tuple[int, int]]:
    """Yield (output column, link column) where they are equal on all trials, in linear memory."""
    if linked.shape == output.shape and match_within_kernel_error(linked, output).all():
        yield from ((column, column) for column in range(output.shape[1]))
        return
    # Sorted by the first trial, the candidates for a column are its few neighbors.
    order = np.argsort(linked[0])
    first_trial = linked[0, order]
    radii = (2e-2 if output.dtype == np.float16 else 1e-4) * np.abs(output[0], dtype=np.float64)
    starts, stops = (np.searchsorted(first_trial, output[0] + sign * radii) for sign in (-1, 1))
    for column, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        candidates = order[max(start - 1, 0) : stop + 1]
        best = candidates[np.abs(linked[:, candidates] - output[:, column, None]).sum(axis=0).argmin()]
        if match_within_kernel_error(linked[:, best], output[:, column]).all():
            yield column, best


def _build_readout(groups: Sequence[LinkedColumns], raw_width: int) -> Readout:
    width = sum(len(group.output_columns) for group in groups)
    readout = Readout(raw_width, np.empty(width, int), np.empty(width), np.full(width, NO_COLUMN))
    for group in groups:
        readout.columns[group.output_columns] = group.raw_columns.start + group.link_columns
        readout.weights[group.output_columns] = group.link.slope
        if group.is_two_class_softmax:
            readout.references[group.output_columns] = group.raw_columns.start + 1 - group.link_columns
    return readout
