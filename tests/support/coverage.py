"""The threshold for tests of the claim that an error holds the true value 95% of the time."""

from math import exp, lgamma, log

import numpy as np

CLAIMED_COVERAGE = 0.95
FALSE_ALARM_RATE = 0.001
"""The probability that independent errors with exactly the claimed coverage fail one assertion."""


def compute_min_coverage(sample_size):
    """Return the FALSE_ALARM_RATE quantile of Binomial(sample_size, CLAIMED_COVERAGE), as a fraction."""
    cumulative_probability = 0.0
    for covered_count in range(sample_size + 1):
        missed_count = sample_size - covered_count
        cumulative_probability += exp(
            lgamma(sample_size + 1)
            - lgamma(covered_count + 1)
            - lgamma(missed_count + 1)
            + covered_count * log(CLAIMED_COVERAGE)
            + missed_count * log(1 - CLAIMED_COVERAGE)
        )
        if cumulative_probability > FALSE_ALARM_RATE:
            break
    return covered_count / sample_size


def assert_coverage(is_covered):
    """Assert that the boolean array `is_covered` is consistent with CLAIMED_COVERAGE."""
    is_covered = np.asarray(is_covered)
    min_coverage = compute_min_coverage(is_covered.size)
    assert min_coverage > 0, f"A sample of {is_covered.size} values is too small to test coverage."
    assert is_covered.mean() >= min_coverage, (
        f"Coverage is {is_covered.mean():.3f} over {is_covered.size} values; expected >= {min_coverage:.3f}."
    )
