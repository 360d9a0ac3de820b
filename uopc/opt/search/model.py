"""The default cost model.

A schedule's time is predicted as the sum of its event counts (see `features`), each times a cost.
The costs start from the target's and are fitted, in log space, to every measurement so far.
A Gaussian process then predicts the remaining error from measured schedules of the same kernel.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from uopc.costs import CYCLE_SECONDS
from uopc.opt.scheduler import Scheduler
from uopc.opt.search.features import EVENT_CYCLES, SHAPE, event_cycles, features

Array = np.ndarray[Any, Any]
_MAX_MEASUREMENTS, _MAX_NEIGHBOURS = 4000, 200  # Only the latest are used, to keep fitting quick.
_PRIOR_WEIGHT = 0.1  # How strongly the costs are pulled towards their first guesses.
_OUTLIER_ERROR = 0.15  # A measurement that is further off, in log time, counts less.
_MAX_FIT_STEPS, _MAX_STEP, _CONVERGED_STEP = 20, 0.5, 0.05
_NOISE_VARIANCE, _LENGTH_SCALE = 0.05, 6.0  # Of the Gaussian process.
# Weights in the distance between two schedules. Sizes in bytes vary widely, so they count less.
_SHARE_SCALE = 8
_SHAPE_SCALES = np.array([0.25 if name in ("scratch_bytes", "prefetch") else 1 for name in SHAPE])


class CostModel(Protocol):
    """What a search needs of a cost model."""

    def predict(self, candidates: Sequence[Scheduler]) -> Sequence[float]:
        """Seconds for each candidate. A search uses only their order."""

    def update(self, scheduler: Scheduler, seconds: float) -> None:
        """Learns from one measurement."""


class LearnedModel:
    """Learns the cost of each kind of event from every kernel that it has seen measured.

    A Gaussian process corrects each prediction from similar schedules of the same kernel.
    """

    def __init__(self) -> None:
        self._prior = np.log(np.array(list(EVENT_CYCLES.values())) * CYCLE_SECONDS)
        self._log_weights = self._prior
        self._seen: list[tuple[bytes, Array, float]] = []  # Kernel, features and log seconds.
        self._is_fitted = True

    def update(self, scheduler: Scheduler, seconds: float) -> None:
        self._seen = self._seen[-_MAX_MEASUREMENTS:]
        self._seen.append((_kernel_key(scheduler), _feature_row(scheduler), float(np.log(seconds))))
        self._is_fitted = False

    def predict(self, candidates: Sequence[Scheduler]) -> list[float]:
        if not candidates:
            return []
        self._fit()
        rows = np.array([_feature_row(candidate) for candidate in candidates])
        kernels = [_kernel_key(candidate) for candidate in candidates]
        logs = self._log_seconds(rows)
        for kernel in set(kernels):
            chosen = np.array([other == kernel for other in kernels])
            logs[chosen] += self._correction(kernel, rows[chosen])
        return [float(seconds) for seconds in np.exp(logs)]

    def _event_seconds(self, rows: Array) -> Array:
        return np.asarray(rows[:, : len(EVENT_CYCLES)] * np.exp(self._log_weights))

    def _log_seconds(self, rows: Array) -> Array:
        return np.asarray(np.log(self._event_seconds(rows).sum(1)))

    def _shares(self, rows: Array) -> Array:
        """Each event's share of the time, which is also the slope of log time by its log cost."""
        seconds = self._event_seconds(rows)
        return np.asarray(seconds / seconds.sum(1, keepdims=True))

    def _fit(self) -> None:
        """Damped Gauss-Newton steps on log time. Each kernel has a constant factor of its own."""
        if self._is_fitted:
            return
        kernels, rows, logs = map(np.array, zip(*self._seen, strict=True))
        groups = np.unique(kernels, return_inverse=True)[1]
        sizes = np.bincount(groups)

        def centred(values: Array) -> Array:
            sums = np.zeros((len(sizes), values.shape[1]))
            np.add.at(sums, groups, values)
            return np.asarray(values - (sums / (sizes[:, None] + 1))[groups])

        for _ in range(_MAX_FIT_STEPS):
            slopes = centred(self._shares(rows))
            errors = centred((logs - self._log_seconds(rows))[:, None])[:, 0]
            trust = 1 / np.maximum(np.abs(errors) / _OUTLIER_ERROR, 1)
            curvature = np.einsum("ni,n,nj->ij", slopes, trust, slopes)
            descent = np.einsum("ni,n->i", slopes, trust * errors)
            descent -= _PRIOR_WEIGHT * (self._log_weights - self._prior)
            step = np.linalg.solve(curvature + 2 * _PRIOR_WEIGHT * np.eye(len(descent)), descent)
            self._log_weights = self._log_weights + np.clip(step, -_MAX_STEP, _MAX_STEP)
            if np.abs(step).max() < _CONVERGED_STEP:
                break
        self._is_fitted = True

    def _embed(self, rows: Array) -> Array:
        """Points that are close if schedules have similar shapes and spend their time alike."""
        sizes = np.log2(1 + rows[:, len(EVENT_CYCLES) :]) * _SHAPE_SCALES
        return np.concatenate([_SHARE_SCALE * np.sqrt(self._shares(rows)), sizes], axis=1)

    def _correction(self, kernel: bytes, rows: Array) -> Array:
        """The Gaussian process's estimate of what `_log_seconds` misses."""
        known = [(row, log) for other, row, log in self._seen if other == kernel]
        if not known:
            return np.zeros(len(rows))
        known_rows, logs = map(np.array, zip(*known[-_MAX_NEIGHBOURS:], strict=True))
        errors = logs - self._log_seconds(known_rows)
        points, median = self._embed(known_rows), np.median(errors)
        covariance = _covariance(points, points) + _NOISE_VARIANCE * np.eye(len(points))
        weights = np.linalg.solve(covariance, errors - median)
        return np.asarray(median + (_covariance(self._embed(rows), points) * weights).sum(1))


def _covariance(first: Array, second: Array) -> Array:
    distances = np.sqrt(((first[:, None] - second[None]) ** 2).sum(2))
    return np.asarray(np.exp(-distances / _LENGTH_SCALE))


def _kernel_key(scheduler: Scheduler) -> bytes:
    return scheduler.ast.unscheduled.ast.key + scheduler.target.arch.encode()


def _feature_row(scheduler: Scheduler) -> Array:
    """An event that is dearer on this machine than usual counts more."""
    fitted = event_cycles(scheduler.target.costs)
    scales = {name: fitted[name] / usual for name, usual in EVENT_CYCLES.items()}
    return np.array([count * scales.get(name, 1) for name, count in features(scheduler).items()])
