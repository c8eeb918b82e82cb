import pytest

from synergy_cli.core.derivatives import Smoothness
from synergy_cli.engines.path.quadrature import VALUE, DifferenceScheme, build_rule, compute_gauss_rule


@pytest.mark.parametrize("order", [1, 2, 3, 6])
@pytest.mark.parametrize("count", [8, 32, 96])
def test_gauss_rules_integrate_powers(order, count):
    t, spectrum = compute_gauss_rule(order, count)
    for power in range(16):
        assert (spectrum[:, 0] * t**power).sum() == pytest.approx((power + 1.0) ** -order, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("is_float64", [False, True])
def test_stencils_stay_on_the_path_and_converge_quickly(order, is_float64):
    """On one feature, any order gives the total change."""
    absolute_errors = []
    for step_exponent in (0, 1):
        rule = build_rule(DifferenceScheme(order, 0, Smoothness.SMOOTH, is_float64=is_float64), 4, step_exponent)
        assert rule.stencil_points.min() >= 0 and rule.stencil_points.max() <= 1
        samples = rule.stencil_points.reshape(1, -1) ** 11
        absolute_errors.append(abs((rule.functionals[:, VALUE] * samples).sum() - 1))
    assert absolute_errors[1] < absolute_errors[0] / 16
