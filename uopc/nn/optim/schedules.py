"""Learning-rate schedules. Each counts its steps in a tensor, so it can step inside `jit`."""

import math
from collections.abc import Callable

from uopc.dtype import dtypes
from uopc.errors import ArgumentError
from uopc.nn.optim.optimizers import Optimizer, OptimizerGroup, state_tensor
from uopc.tensor import Tensor, no_grad


def _rates(optimizer: Optimizer) -> list[Tensor]:
    if isinstance(optimizer, OptimizerGroup):
        return [rate for member in optimizer.optimizers for rate in _rates(member)]
    return [optimizer.lr]


def _require_positive(name: str, **counts: float) -> None:
    for argument, count in counts.items():
        if not count > 0:
            raise ArgumentError(f"{name}: {argument} must be more than 0, got {count}")


def _cosine(start: Tensor | float, end: Tensor | float, progress: Tensor) -> Tensor:
    return (1 + (progress.clamp(0, 1) * math.pi).cos()) / 2 * (start - end) + end


class _Schedule:
    def __init__(self, optimizer: Optimizer) -> None:
        self.rates = _rates(optimizer)
        self.initial_rates = [lr.detach().clone().is_param_(False) for lr in self.rates]
        self.steps = state_tensor((1,), 0, dtypes.int64, self.rates[0].device)
        self._write_rates()

    def step(self) -> None:
        """Moves on to the next rate. Call it after the optimiser's step."""
        self.steps.assign(self.steps + 1)
        self._write_rates()

    def _write_rates(self) -> None:
        with no_grad():
            for lr, initial in zip(self.rates, self.initial_rates, strict=True):
                lr.assign(self._rate(initial, self.steps.cast(lr.dtype).to(lr.device)))

    def _rate(self, initial: Tensor, steps: Tensor) -> Tensor:
        raise NotImplementedError


class LambdaLR(_Schedule):
    """The initial rate times `lr_lambda(steps)`, where `steps` is a float tensor."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Tensor], Tensor | float]) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def _rate(self, initial: Tensor, steps: Tensor) -> Tensor:
        return initial * self.lr_lambda(steps)


class StepLR(_Schedule):
    """Multiplies the rate by `gamma` once in every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        _require_positive("StepLR", step_size=step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer)

    def _rate(self, initial: Tensor, steps: Tensor) -> Tensor:
        return initial * self.gamma ** (steps / self.step_size).floor()


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class LinearLR(_Schedule):
    """Scales the rate by a factor that goes from one value to another in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        _require_positive("LinearLR", total_iters=total_iters)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def _rate(self, initial: Tensor, steps: Tensor) -> Tensor:
        progress = (steps / self.total_iters).minimum(1)
        return initial * (self.start_factor + (self.end_factor - self.start_factor) * progress)


class CosineAnnealingLR(_Schedule):
    """Rises linearly for `warmup_steps`, falls on a cosine to `eta_min` at `T_max`, and stays."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, warmup_steps: int = 0
    ) -> None:
        if not 0 <= warmup_steps < T_max:
            raise ArgumentError(
                "CosineAnnealingLR: expected 0 <= warmup_steps < T_max, "
                f"got {warmup_steps} and {T_max}"
            )
        self.T_max, self.eta_min, self.warmup_steps = T_max, eta_min, warmup_steps
        super().__init__(optimizer)

    def _rate(self, initial: Tensor, steps: Tensor) -> Tensor:
        progress = (steps - self.warmup_steps) / (self.T_max - self.warmup_steps)
        warmup = ((steps + 1) / (self.warmup_steps + 1)).minimum(1)
        return _cosine(initial, self.eta_min, progress) * warmup


class OneCycleLR(_Schedule):
    """Rises to `max_lr` for the fraction `pct_start` of the steps, then falls, on half cosines."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float,
        total_steps: int,
        pct_start: float = 0.3,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        divisors = {"div_factor": div_factor, "final_div_factor": final_div_factor}
        _require_positive("OneCycleLR", total_steps=total_steps, **divisors)
        if not 0 <= pct_start < 1:
            raise ArgumentError(f"OneCycleLR: pct_start must be in [0, 1), got {pct_start}")
        self.max_lr, self._first_lr = max_lr, max_lr / div_factor
        self._last_lr = self._first_lr / final_div_factor
        self._peak_step, self._last_step = pct_start * total_steps - 1, total_steps - 1
        super().__init__(optimizer)

    def _rate(self, initial: Tensor, steps: Tensor) -> Tensor:
        rising = _cosine(self._first_lr, self.max_lr, steps / self._peak_step)
        progress = (steps - self._peak_step) / (self._last_step - self._peak_step)
        falling = _cosine(self.max_lr, self._last_lr, progress)
        return (steps < self._peak_step).where(rising, falling)
