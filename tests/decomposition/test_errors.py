"""The errors cover the population's values, and drawing baselines adds no bias."""

import numpy as np
import pytest

from tests.support.coverage import assert_coverage
from tests.support.sobol import estimate_known_values


def test_the_sobol_indices_of_the_ishigami_function_are_within_the_errors():
    values, errors, expected = estimate_known_values("ishigami", 0, 10_000, budget=100).T
    assert (abs(values - expected) <= errors).all()
    assert errors[:6].max() < 0.06


@pytest.mark.parametrize(("name", "row_count", "budget"), [("ishigami", 60, None), ("products", 300, 128)])
def test_errors_cover_rows_and_baselines(name, row_count, budget):
    values, errors, expected = np.array(
        [estimate_known_values(name, seed, row_count, budget=budget) for seed in range(40)]
    ).T
    assert_coverage((abs(values - expected) <= errors).ravel())
    assert np.median(errors.mean(axis=1) / values.std(axis=1)) < 4.5
    if budget:  # the square of a mean of 8 baselines would be 40% too large
        assert values[5].mean() == pytest.approx(expected[5, 0], rel=0.12)
