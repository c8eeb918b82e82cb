"""Stepwise regression for a few terms among many players, on far fewer coalitions than there are players.

Each parity is weighted by its own residual variance, so that many small main effects don't hide the interactions.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import lgamma, log
from typing import NamedTuple

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.core.members import to_members
from synergy_cli.core.parallel import report_progress
from synergy_cli.core.top_sets import select_top_sets
from synergy_cli.engines.sampled.linalg import eliminate_backward, select_forward
from synergy_cli.engines.sampled.search.differences import list_subsets
from synergy_cli.engines.sampled.search.paired_sample import PairedSample
from synergy_cli.engines.sampled.search.synergy_model import SynergyModel
from synergy_cli.engines.sampled.sparse import Term
from synergy_cli.engines.sampled.strata import to_parity_components

MAX_TERM_SIZE, MAX_TERMS = 6, 400
MIN_PAIRS_PER_TERM = 3
PARENT_COUNT, CHILD_COUNT = 150, 150
PAIR_SCAN_FLOPS = 2**29
MAX_VARIANCE_RATIO = 1e5
"""Between the parities. It keeps the Gram matrix well conditioned once one of them is fitted exactly."""
DEGREES_PER_TERM = 2.5
"""A term that was selected for its fit takes more than one degree of freedom."""
BASE_THRESHOLD, THRESHOLD_PER_NAT, ENTRY_FRACTION = 2.0, 1.6, 0.7
"""A term stays if its squared t-statistic pays for its description length, and enters at a fraction of that."""
PROPOSAL_NATS = 1.0


class Basis(NamedTuple):
    """The product of z_i over `members`, which suits conjunctions, or of 1 − 2z_i, which has no smaller effects."""

    members: Term
    is_parity: bool = False

    def list_facets(self) -> list[Basis]:
        """Return it, and the products that lack one member."""
        members = self.members
        return [
            create_basis(members[:index] + members[index + 1 :], self.is_parity) for index in range(len(members) + 1)
        ]


def create_basis(members: Iterable[int], is_parity: bool) -> Basis:
    members = tuple(sorted(set(members)))
    return Basis(members, is_parity and len(members) > 1)


class SparseRegression:
    """`proposals` are sets for which there is other evidence."""

    def __init__(
        self, sample: PairedSample, terms: Sequence[Basis], proposals: Iterable[Term], noise_std: float
    ) -> None:
        self.sample, self.terms, self.min_variance = sample, list(terms), max(noise_std**2, 1e-200)
        self.proposals = _list_facets(_add_twins(map(Basis, proposals)))
        self.target = sample.remove_trend(sample.components)
        self.variances = np.maximum(np.mean(self.target**2, axis=1), self.min_variance)
        """[parity], of the residual."""
        self.columns = self._build_columns(self.terms)
        for _ in range(2):
            self._fit_coefficients()

    def build_model(self) -> SynergyModel:
        synergies: dict[Term, float] = defaultdict(float)
        for (members, is_parity), coefficient in zip(self.terms, self.coefficients.tolist(), strict=True):
            for subset in list_subsets(members)[1:] if is_parity else [members]:
                synergies[subset] += coefficient * ((-2) ** len(subset) if is_parity else 1)
        return SynergyModel(dict(synergies))

    def improve_terms(self, round_count: int, rng: np.random.Generator) -> None:
        """Add and remove terms until they stop changing."""
        for _ in range(round_count):
            report_progress()
            previous = set(self.terms)
            if self.variances.max() > 4 * self.min_variance:
                self._add_terms(self._list_candidates(rng))
            self.remove_terms()
            if set(self.terms) == previous:
                break

    @property
    def _weights(self) -> Floats:
        """[parity]: inverse variances, scaled so that the smaller is 1."""
        ratios: Floats = self.variances.max() / self.variances
        return ratios.clip(None, MAX_VARIANCE_RATIO)

    def _evaluate_bases(self, terms: Sequence[Basis]) -> Floats:
        """Return [parity, term, pair]."""
        kinds = np.array([term.is_parity for term in terms], int)[:, None]
        products = self.sample.factors[kinds, to_members(term.members for term in terms)].prod(axis=1, dtype=np.int8)
        return to_parity_components(*np.split(products.astype(np.float32), 2, axis=1))

    def _build_columns(self, terms: Sequence[Basis]) -> Floats:
        return self.sample.remove_trend(self._evaluate_bases(terms).astype(float))

    def _multiply_columns(self, left: Floats, right: Floats) -> Floats:
        """Return the weighted inner products [left column, right column]."""
        products: Floats = np.tensordot(self._weights, left @ right.swapaxes(1, 2), 1)
        return products

    def _fit_coefficients(self) -> None:
        grams = self._weights[:, None, None] * (self.columns @ self.columns.swapaxes(1, 2))
        self.inverse_gram = np.linalg.inv(grams.sum(axis=0) + 1e-9 * np.eye(len(self.terms)))
        self.leverages = (grams * self.inverse_gram).sum(axis=(1, 2))
        """[parity]: how many of the terms it determines."""
        self.coefficients = self.inverse_gram @ self._multiply_columns(self.columns, self.target[:, None])[:, 0]
        self.residual = self.target - self.coefficients @ self.columns
        degrees = np.maximum(len(self.sample) - DEGREES_PER_TERM * self.leverages, len(self.sample) / 4)
        self.variances = np.maximum((self.residual**2).sum(axis=1) / degrees, self.min_variance)

    def _list_candidates(self, rng: np.random.Generator) -> list[Basis]:
        """Return the best extensions by one or two players of the terms, their facets and promising single players."""
        residual = (self._weights[:, None] * self.residual / np.sqrt(self.variances.max())).astype(np.float32)
        players = select_top_sets(residual[1] @ self.sample.centered_masks, PARENT_COUNT)
        singles, facets = [Basis((player,)) for player in players.tolist()], _list_facets(self.terms)
        facets = [facets[index] for index in rng.permutation(len(facets))[: 2 * PARENT_COUNT]]
        parents = list(dict.fromkeys([*self.proposals, *facets, *singles]))
        children, pairs = self._scan_children(parents, residual), self._scan_pairs(residual[0], rng)
        grandchildren = self._scan_children([*children[: PARENT_COUNT // 3], *pairs], residual)[: CHILD_COUNT // 3]
        candidates = [
            *singles[:20],
            *self.proposals,
            *facets[:CHILD_COUNT],
            *_list_facets([*children[:20], *grandchildren[:10]]),
            *_add_twins([*children[:40], *pairs]),
            *children,
            *grandchildren,
        ]
        existing = {Basis(()), *self.terms}
        return sorted(set(candidates) - existing, key=lambda term: (len(term.members), term))

    def _scan_children(self, parents: list[Basis], residual: Floats) -> list[Basis]:
        """Rank each parent times one centered player, which swaps the parities, by its correlation with `residual`."""
        columns, densities = self._evaluate_bases(parents)[::-1], self.sample.densities
        norms = np.tensordot(self._weights, columns**2, 1) @ (densities * (1 - densities))
        scores = (columns * residual[:, None]).sum(axis=0) @ self.sample.centered_masks
        scores /= np.sqrt(norms + 1)[:, None]
        for index, (members, _) in enumerate(parents):
            scores[index, list(members) if len(members) < MAX_TERM_SIZE else slice(None)] = 0
        indices, players = np.divmod(select_top_sets(scores.ravel(), CHILD_COUNT), scores.shape[1])
        best = zip((parents[index] for index in indices), players.tolist(), strict=True)
        return list(dict.fromkeys(create_basis((*members, player), is_parity) for (members, is_parity), player in best))

    def _scan_pairs(self, even: Floats, rng: np.random.Generator) -> list[Basis]:
        """Return the best pairs by the even residual alone, with one member among as many players as is cheap."""
        masks = self.sample.centered_masks
        players = rng.permutation(masks.shape[1])[: PAIR_SCAN_FLOPS // masks.size]
        scores = masks[:, players].T * even @ masks
        scores[np.arange(len(players)), players] = 0
        indices, partners = np.divmod(select_top_sets(scores.ravel(), CHILD_COUNT // 2), scores.shape[1])
        pairs = zip(players[indices].tolist(), partners.tolist(), strict=True)
        return list(dict.fromkeys(create_basis(pair, False) for pair in pairs))

    def _compute_thresholds(self, terms: list[Basis]) -> Floats:
        """Return [term]: the loss that each must remove, from its description length given the other terms.

        A player costs less the more terms it is in, as in a Chinese restaurant process, and so does a shared facet.
        """
        n, current, proposed = self.sample.masks.shape[1], set(self.terms), set(self.proposals)
        counts = Counter(player for term in current for player in term.members)
        facet_counts = Counter(facet.members for term in current for facet in term.list_facets())
        new_count = 2 + sum(count == 1 for count in counts.values())
        total, lengths = counts.total() + new_count, []
        for term in terms:
            members, is_current = term.members, term in current
            costs = [log(total / (counts[player] - is_current + new_count / n)) for player in members]
            length = sum(costs) - lgamma(len(members) + 1)
            for index, cost in enumerate(costs if len(members) > 2 else ()):
                if facet_counts[members[:index] + members[index + 1 :]] > is_current:
                    length = min(length, cost + log(len(current)))
            lengths.append(max(min(length, PROPOSAL_NATS) if term in proposed else length, 0))
        thresholds: Floats = (BASE_THRESHOLD + THRESHOLD_PER_NAT * np.array(lengths)) * self.variances.max()
        return thresholds

    def _add_terms(self, candidates: list[Basis]) -> None:
        columns = self._build_columns(candidates)
        cross = self._multiply_columns(self.columns, columns)
        gram = self._multiply_columns(columns, columns) - cross.T @ self.inverse_gram @ cross
        correlations = self._multiply_columns(columns, self.residual[:, None])[:, 0]
        capacity = min(MAX_TERMS - len(self.terms), int(len(self.sample) / MIN_PAIRS_PER_TERM - self.leverages.max()))
        thresholds = ENTRY_FRACTION * self._compute_thresholds(candidates)
        added = select_forward(gram, correlations, thresholds, min(capacity, 4 + len(self.terms) // 2))
        self.terms += [candidates[index] for index in added]
        self.columns = np.concatenate([self.columns, columns[:, added]], axis=1)
        self._fit_coefficients()

    def remove_terms(self, threshold_factor: float = 1.0) -> None:
        self._fit_coefficients()
        is_retained, _ = eliminate_backward(
            self.inverse_gram, self.coefficients, threshold_factor * self._compute_thresholds(self.terms), 0
        )
        self.terms = [self.terms[index] for index in np.flatnonzero(is_retained)]
        self.columns = self.columns[:, is_retained]
        self._fit_coefficients()


def _list_facets(terms: Iterable[Basis]) -> list[Basis]:
    return list(dict.fromkeys(facet for term in terms for facet in term.list_facets()))


def _add_twins(terms: Iterable[Basis]) -> list[Basis]:
    """Return both products of each term's members."""
    return [create_basis(members, is_parity) for members, _ in terms for is_parity in (False, True)]
