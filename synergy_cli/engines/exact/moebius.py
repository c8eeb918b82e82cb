"""The fast Möbius and zeta transforms of a full table of 2ⁿ coalitions, as a few matrix products.

Each is a Kronecker power of a 2 × 2 matrix, so it can be applied to a few bits of the index at a time.
A product moves the bits that it has done to the other end of the index, which avoids transposes.
"""

from collections.abc import Sequence
from functools import cache, lru_cache, reduce

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.methods.base import MethodOrder

DIGIT_BITS = 4


def compute_moebius_transform(tables: Floats) -> Floats:
    """The Möbius transform: [game, 2ⁿ] → φ as [2ⁿ, game]."""
    game_count, count = tables.shape
    for bits in _split_bits(count.bit_length() - 1):
        tables = _compute_kronecker_power(((1, 0), (-1, 1)), bits) @ tables.reshape(-1, 2**bits).T
    return tables.reshape(count, game_count)


def distribute_synergies(phi: Floats, method_order: MethodOrder) -> Floats:
    """I_T = Σ_{S⊇T} w(|S|, |T|) φ_S: φ as [2ⁿ, game] → [game, set]."""
    n = len(phi).bit_length() - 1
    by_size: list[Floats] = [np.empty((phi.shape[1], 0))]
    for size in range(1, min(method_order.order, n) + 1):
        if method_order.is_synergy_at(size, n):
            by_size.append(phi[_list_bitmasks(n, size)].T)
        else:
            by_size.append(_sum_over_supersets(phi, [float(w) for w in method_order.list_weights(size, n)], size))
    return np.concatenate(by_size, axis=1)


def _sum_over_supersets(phi: Floats, weights: Sequence[float], size: int) -> Floats:
    n, game_count = len(phi).bit_length() - 1, phi.shape[1]
    # A coalition's size is that of its high bits plus that of its low ones.
    high, low = (np.bitwise_count(np.arange(2**bits)) for bits in (n // 2, n - n // 2))
    summed = np.array(weights)[np.arange(n // 2 + 1)[:, None] + low][high].reshape(-1, 1)
    summed = np.multiply(summed, phi, out=summed if game_count == 1 else None)
    for bits in _split_bits(n):
        # Digits with more than `size` bits set can't belong to a requested set, so the table shrinks.
        contains = _compute_kronecker_power(((1, 1), (0, 1)), bits)[_list_small_digits(bits, size)]
        summed = summed.reshape(2**bits, -1).T @ contains.T
    values: Floats = np.take(summed.reshape(game_count, -1), _list_compressed_indices(n, size), axis=1)
    return values


@lru_cache(maxsize=256)
def _list_compressed_indices(n: int, size: int) -> Ints:
    bitmasks = _list_bitmasks(n, size)
    positions = np.zeros_like(bitmasks)
    for bits in _split_bits(n):
        n -= bits
        digits = _list_small_digits(bits, size)
        positions = positions * len(digits) + np.searchsorted(digits, bitmasks >> n & 2**bits - 1)
    return positions


def _list_bitmasks(n: int, size: int) -> Ints:
    bitmasks: Ints = (1 << subsets.list_subsets(n, size).astype(np.int64)).sum(axis=1)
    return bitmasks


def _split_bits(n: int) -> list[int]:
    digit_count, remaining_bits = divmod(n, DIGIT_BITS)
    return [DIGIT_BITS] * digit_count + ([remaining_bits] if remaining_bits else [])


@cache
def _list_small_digits(bits: int, size: int) -> Ints:
    return np.flatnonzero(np.bitwise_count(np.arange(2**bits)) <= size)


@cache
def _compute_kronecker_power(matrix: tuple[tuple[int, int], tuple[int, int]], bits: int) -> Floats:
    power: Floats = reduce(np.kron, [np.array(matrix, np.float64)] * bits)
    return power
