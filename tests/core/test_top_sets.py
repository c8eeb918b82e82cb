import numpy as np
import pytest

from synergy_cli.core.top_sets import select_top_sets


@pytest.mark.parametrize("set_count", [5, 1000])
@pytest.mark.parametrize("count", [None, 0, 3, 200, 2000])
def test_selection_equals_a_stable_sort_by_magnitude(set_count, count):
    values = np.random.default_rng(0).integers(-40, 40, (3, set_count)).astype(float)
    expected = [sorted(range(set_count), key=lambda index: -abs(row[index]))[:count] for row in values]
    assert select_top_sets(values, count).tolist() == expected
    assert select_top_sets(values[0], count).tolist() == expected[0]
