"""An activation function on [−reach, reach] as a line plus a Fourier series.

Its second derivative is extended antiperiodically and integrated twice. That derivative vanishes outside a small
radius for tanh, ReLU and their like. Any other is tapered to 0 beyond the reach.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints

MIN_SAMPLE_COUNT = 2**8
MAX_RADIUS = 64.0
RADII = 2 ** np.arange(-40, 30, 0.125)
TAPER_SHARPNESS = 2.5
CACHED_SERIES_COUNT = 32


@dataclass(frozen=True)
class FourierSeries:
    """constant + slope · x + Re Σ_k coefficients[k] · exp(i · (k + ½) · step · x)"""

    slope: float
    step: float
    coefficients: Array
    error: float
    """The largest deviation from the function within the reach. Infinite if the function is not finite."""

    @cached_property
    def tail_sums(self) -> Floats:
        """[k]: the sum of the magnitudes of the coefficients from k on. It ends in 0."""
        return np.append(np.cumsum(abs(self.coefficients[::-1]))[::-1], 0)

    @cached_property
    def _ascending_envelope(self) -> Floats:
        return np.maximum.accumulate(abs(self.coefficients[::-1]))

    def count_coefficients_above(self, thresholds: Floats) -> Ints:
        """Return the length of the shortest head that has all coefficients above each of `thresholds`."""
        return len(self.coefficients) - np.searchsorted(self._ascending_envelope, thresholds, "right")

    def count_tails_above(self, thresholds: Floats) -> Ints:
        """Return the length of the shortest head whose tail sum is at most each of `thresholds`."""
        return len(self.tail_sums) - np.searchsorted(self._ascending_tail_sums, thresholds, "right")

    @cached_property
    def _ascending_tail_sums(self) -> Floats:
        return self.tail_sums[::-1].copy()


class Activation:
    """A continuous function of one variable, and its series for any reach."""

    def __init__(
        self, function: Callable[[Floats], Floats], is_smooth: bool, rtol: float, max_sample_count: int
    ) -> None:
        """`function` is elementwise, and precise to float64. `rtol` is relative to its slopes."""
        self.function, self.is_smooth = function, is_smooth
        self.rtol, self.max_sample_count = rtol, max_sample_count
        self.get_series = lru_cache(CACHED_SERIES_COUNT)(self._build_series)

    @cached_property
    def _slope_scale(self) -> float:
        return float(abs(np.diff(self.function(np.arange(-8.0, 9)))).max())

    @cached_property
    def radius(self) -> float:
        """The function is a line on each side of [−radius, radius]. It is 0 for ReLU, and infinite for a sine."""
        with np.errstate(all="ignore"):
            values = self.function(np.stack([RADII, -RADII]))
            slopes = np.diff(values) / np.diff(RADII)
            rounding = 16 * np.finfo(float).eps * abs(values[:, 2:]) / np.diff(RADII)[:-1]
            is_straight = abs(np.diff(slopes)) <= self.rtol * self._slope_scale + rounding
        curved = np.flatnonzero(~is_straight.all(axis=0))
        radius = float(RADII[curved[-1] + 2]) if len(curved) else 0.0
        return radius if radius <= MAX_RADIUS else np.inf

    def _build_series(self, reach: float) -> FourierSeries:
        sample_count = MIN_SAMPLE_COUNT if self.is_smooth or self.radius else self.max_sample_count
        previous_error = np.inf
        while True:
            with np.errstate(all="ignore"):
                series = self._interpolate_function(reach, sample_count)
            # A smooth function's error falls steeply until only rounding, or the curvature past the radius, is left.
            is_stagnant = self.is_smooth and previous_error / 2 < series.error < self.rtol**0.5 * self._slope_scale
            if series.error <= self.rtol * self._slope_scale or is_stagnant or sample_count >= self.max_sample_count:
                return series
            previous_error = series.error
            sample_count *= 4

    def _interpolate_function(self, reach: float, sample_count: int) -> FourierSeries:
        """Return the series through `sample_count` points of each half period."""
        # The taper adds frequencies, which matters little beside those of a kink.
        is_tapered = self.radius == np.inf or (not self.is_smooth and self.radius > 2 * reach)
        half_period = 3 * reach if is_tapered else reach + self.radius
        spacing = half_period / sample_count
        points = spacing * np.arange(-sample_count - 1, sample_count + 1)
        if is_tapered:
            curvature = np.diff(self.function(points.clip(-2 * reach, 2 * reach)), 2)
            position = (3 - 2 * abs(points[1:-1]) / reach).clip(-1, 1)
            curvature *= (1 + np.tanh(TAPER_SHARPNESS * np.tan(np.pi / 2 * position))) / 2
        else:
            curvature = np.diff(self.function(points), 2)
        angles = np.pi / sample_count * np.arange(1, sample_count, 2)
        coefficients = np.fft.rfft(curvature)[1::2] / (2 * sample_count * np.sin(angles / 2) ** 2)
        # The error is measured at the midpoints. A kink elsewhere between two points has at most twice that.
        spectrum = np.zeros(sample_count + 1, complex)
        spectrum[1::2] = -sample_count * coefficients * np.exp(0.5j * angles)
        midpoints = points[1:-1] + spacing / 2
        is_inside = abs(midpoints) <= reach
        midpoints = midpoints[is_inside]
        residuals = self.function(midpoints) - np.fft.irfft(spectrum)[is_inside]
        slope = (residuals[-1] - residuals[0]) / (midpoints[-1] - midpoints[0])
        error = 2 * abs(residuals - residuals[0] - slope * (midpoints - midpoints[0])).max()
        return FourierSeries(slope, 2 * np.pi / half_period, coefficients, error if error >= 0 else np.inf)
