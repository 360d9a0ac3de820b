"""Random numbers, from a counter-based generator.

Each element is Threefry of the seed and of its index in one long stream. A draw only advances the
counter, so it is an ordinary elementwise graph that fuses, and is the same on every device.
"""

import math
import operator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from uopc.dtype import DType, DTypeLike, default_float, dtypes, to_dtype
from uopc.engine.locks import LOCK
from uopc.engine.transfer import move
from uopc.errors import ArgumentError, DTypeError, ShapeError
from uopc.ir import dag
from uopc.ir.ops import Ops
from uopc.ir.symbolic import as_dim, maximum, product
from uopc.ir.uop import Dim, Shape, UOp
from uopc.settings import current
from uopc.tensor.arguments import device_of, shape_of, warn_if_trained
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.sizes import at_most, bits_to_count

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


class Generator(NamedTuple):
    """The random state: two uint64 tensors, so that a jitted function reads and advances them.

    They move to the device of each draw, so all devices share one stream.
    """

    seed: TensorBase
    counter: TensorBase


def threefry(key: tuple[UOp, UOp], counter: tuple[UOp, UOp]) -> tuple[UOp, UOp]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), on uint32 words."""
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    left, right = counter[0] + keys[0], counter[1] + keys[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[:4] if block % 2 else _ROTATIONS[4:]:
            left = left + right
            right = ((right << bits) | (right >> (32 - bits))) ^ left
        left, right = left + keys[block % 3], right + (keys[(block + 1) % 3] + block)
    return left, right


def _split_words(word: UOp) -> tuple[UOp, UOp]:
    return word.cast(dtypes.uint32), (word >> 32).cast(dtypes.uint32)


def _join_words(low: UOp, high: UOp) -> UOp:
    return (high.cast(dtypes.uint64) << 32) | low.cast(dtypes.uint64)


def _advanced(counter: UOp, count: Dim) -> UOp:
    count = maximum(count, 2)  # 0 and 1 would be constants, and need kernels of their own.
    if isinstance(count, UOp):
        return counter + count.cast(dtypes.uint64)
    if counter.op is Ops.ADD and (earlier := counter.rhs).op is Ops.VAR:
        # One sum, not a chain: building a model makes hundreds of draws before any is computed.
        counter, count = counter.lhs, count + earlier.arg.bits
    return counter + dag.scalar(count, dtypes.uint64)


def _unit_float(word: UOp, bits: int) -> UOp:
    """The top `bits` of a word as a float in [0, 1), exactly."""
    wide = word.dtype is dtypes.uint64
    whole = (word >> (word.dtype.bitsize - bits)).bitcast(dtypes.int64 if wide else dtypes.int32)
    return whole.cast(dtypes.float64 if wide else dtypes.float32) * 2.0**-bits


class RandomOps(TensorBase):
    _generator: ClassVar[Generator]

    @classmethod
    def manual_seed(cls, seed: int = 0) -> None:
        """Restarts the stream of random numbers, which all threads share."""
        words = operator.index(seed) % 2**64, 0
        with LOCK:
            for state, word in zip(cls._generator, words, strict=True):
                state._write(state._as_tensor("manual_seed", np.array(word, np.uint64)))

    @classmethod
    def _draw_words(cls, shape: Shape, device: str | None) -> tuple[UOp, UOp]:
        """Two fresh uint32 words for each element."""
        count, device = product(shape), device_of(device)
        with LOCK:
            for state in cls._generator:
                move(state._storage, device)
            seed, start = cls._generator.seed.uop, cls._generator.counter.uop
            counter = cls._generator.counter._traced()
            counter._write(counter._wrap(_advanced(start, count)))
        indices = dag.reshape(dag.iota(count), shape).cast(dtypes.uint64) + start
        return threefry(_split_words(seed), _split_words(indices))

    @classmethod
    def _draw_uniform(cls, shape: Shape, dtype: DType, device: str | None) -> UOp:
        """Uniform on [0, 1), in the working type, but with no more bits than `dtype` holds."""
        low, high = cls._draw_words(shape, device)
        word = _join_words(low, high) if dtype is dtypes.float64 else low
        return _unit_float(word, dtypes.finfo(dtype)[1] + 1)

    @classmethod
    def _draw_normal(cls, shape: Shape, dtype: DType, device: str | None) -> UOp:
        """By the Box-Muller transform."""
        if dtype is dtypes.float64:
            length, angle = (cls._draw_uniform(shape, dtype, device) for _ in range(2))
        else:
            length, angle = (_unit_float(word, 24) for word in cls._draw_words(shape, device))
        radius = ((1.0 - length).alu(Ops.LOG) * -2.0).alu(Ops.ABS).alu(Ops.SQRT)
        return radius * (angle * math.tau).alu(Ops.COS)

    @classmethod
    def rand(
        cls, *shape: Any, dtype: DTypeLike | None = None, contiguous: bool = True, **options: Any
    ) -> Self:
        """Uniform on [0, 1). `contiguous` changes nothing: the compiler decides what to store."""
        if not (target := to_dtype(dtype or default_float())).is_float:
            raise DTypeError(f"rand: expected a floating-point dtype, got {target}")
        values = cls._draw_uniform(shape_of("rand", shape), target, options.get("device"))
        return cls._created(values.cast(target), **options)

    def rand_like(self, dtype: DTypeLike | None = None, **options: Any) -> Self:
        """`rand` with this tensor's shape and type, on its device."""
        options["device"] = options.get("device") or self.device
        return self.rand(self.shape, dtype=dtype or self.dtype, **options)

    @classmethod
    def randn(cls, *shape: Any, dtype: DTypeLike | None = None, **options: Any) -> Self:
        """Normal, with mean 0 and standard deviation 1."""
        target = to_dtype(dtype or default_float())
        values = cls._draw_normal(shape_of("randn", shape), target, options.get("device"))
        return cls._created(values.cast(target), **options)

    def randn_like(self, dtype: DTypeLike | None = None, **options: Any) -> Self:
        """`randn` with this tensor's shape and type, on its device."""
        options["device"] = options.get("device") or self.device
        return self.randn(self.shape, dtype=dtype or self.dtype, **options)

    @classmethod
    def randint(
        cls,
        *shape: Any,
        low: int = 0,
        high: int = 10,
        dtype: DTypeLike = dtypes.int32,
        **options: Any,
    ) -> Self:
        """Whole numbers from `low` to `high - 1`, each equally likely."""
        low, high, target = operator.index(low), operator.index(high), to_dtype(dtype)
        if not target.is_int:
            raise DTypeError(f"randint: expected an integer dtype, got {target}")
        if not target.min <= low < high <= target.max + 1:
            raise ArgumentError(
                f"randint: expected low < high within {target}, got {low} and {high}"
            )
        words = _join_words(*cls._draw_words(shape_of("randint", shape), options.get("device")))
        if high - low < 2**64:
            words = words % dag.scalar(high - low, dtypes.uint64)
        return cls._created((words + dag.scalar(low, dtypes.uint64)).cast(target), **options)

    @classmethod
    def randperm(
        cls, n: int, device: str | None = None, dtype: DTypeLike = dtypes.int32, **options: Any
    ) -> Self:
        """The numbers 0 to `n - 1` in a random order."""
        words = _join_words(*cls._draw_words(shape_of("randperm", (n,)), device))
        keys = cls._on(device_of(device), dag.contiguous(words.bitcast(dtypes.int64)))
        return cls._created(keys.argsort().cast(dtype).uop, device, **options)

    @classmethod
    def normal(
        cls,
        *shape: Any,
        mean: float = 0.0,
        std: float = 1.0,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Self:
        """Normal, with the given mean and standard deviation."""
        warn_if_trained("normal", mean=mean, std=std)
        if not std >= 0:
            raise ArgumentError(f"normal: std must be 0 or more, got {std}")
        target = to_dtype(dtype or default_float())
        device = device_of(options.get("device"))
        values = cls._on(device, cls._draw_normal(shape_of("normal", shape), target, device))
        return cls._created((values * std + mean).uop.cast(target), **options)

    @classmethod
    def uniform(
        cls,
        *shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Self:
        """Uniform from `low` to `high`."""
        warn_if_trained("uniform", low=low, high=high)
        if not low <= high:
            raise ArgumentError(f"uniform: expected low <= high, got {low} and {high}")
        target = to_dtype(dtype or default_float())
        grid = target if target.is_float else dtypes.float32
        device = device_of(options.get("device"))
        values = cls._on(device, cls._draw_uniform(shape_of("uniform", shape), grid, device))
        values = values * (high - low) + low
        values = values if target.is_float else values.floor()
        return cls._created(values.uop.cast(target), **options)

    @classmethod
    def _scaled_by_fan(
        cls, gain: float, fan: Dim, shape: Shape, is_normal: bool = False, **options: Any
    ) -> Self:
        """Uniform within ±sqrt(gain / fan), or normal with that as its standard deviation."""
        if isinstance(fan := as_dim(fan), UOp):  # It is known only when the plan runs.
            unit = cls._scaled_by_fan(gain, 1, shape, is_normal, **options)
            scaled = unit * unit._to_float()._size(fan).maximum(1).rsqrt()
            return cls._created(scaled.uop.cast(unit.dtype), unit.device, unit._requires_grad)
        bound = math.sqrt(gain / max(fan, 1))
        if is_normal:
            return cls.normal(shape, std=bound, **options)
        return cls.uniform(shape, low=-bound, high=bound, **options)

    @classmethod
    def scaled_uniform(cls, *shape: Any, **options: Any) -> Self:
        """Uniform within ±1 / sqrt(number of elements)."""
        sizes = shape_of("scaled_uniform", shape)
        return cls._scaled_by_fan(1, product(sizes), sizes, **options)

    @classmethod
    def glorot_uniform(cls, *shape: Any, **options: Any) -> Self:
        """Uniform within ±sqrt(6 / (first size + product of the other sizes))."""
        sizes = shape_of("glorot_uniform", shape)
        return cls._scaled_by_fan(6, sum(sizes[:1], product(sizes[1:])), sizes, **options)

    @classmethod
    def kaiming_uniform(cls, *shape: Any, a: float = 0.01, **options: Any) -> Self:
        """Uniform, scaled to keep the variance through a leaky ReLU of slope `a`."""
        sizes = shape_of("kaiming_uniform", shape)
        return cls._scaled_by_fan(6 / (1 + a * a), product(sizes[1:]), sizes, **options)

    @classmethod
    def kaiming_normal(cls, *shape: Any, a: float = 0.01, **options: Any) -> Self:
        """Normal, scaled to keep the variance through a leaky ReLU of slope `a`."""
        sizes = shape_of("kaiming_normal", shape)
        return cls._scaled_by_fan(2 / (1 + a * a), product(sizes[1:]), sizes, True, **options)

    def multinomial(self, num_samples: int = 1, replacement: bool = False) -> Self:
        """Indices into the last axis, drawn in proportion to the weights in each row."""
        if self.ndim not in (1, 2) or self.shape[-1] == 0:
            raise ShapeError(f"multinomial: expected 1 or 2 axes of weights, got {self.shape}")
        choices = self.shape[-1]
        if num_samples < 1 or not (
            replacement or num_samples == 1 or at_most(num_samples, choices)
        ):
            raise ShapeError(
                f"multinomial: cannot draw {num_samples} of {choices} choices "
                f"{'with' if replacement else 'without'} replacement"
            )
        work = dtypes.float64 if self.dtype is dtypes.float64 else dtypes.float32
        weights = self.detach().cast(work)
        is_valid = ((weights >= 0) & weights.isfinite()).all() & (weights.max(-1) > 0).all()
        message = "multinomial: weights must be finite and not negative, and not all 0 in a row"
        weights = weights._check(is_valid.logical_not(), message)
        if replacement and num_samples > 1:
            return weights._draw_with_replacement(num_samples)
        # Draw an exponential time for each choice, at the rate of its weight. The earliest win.
        times = -(1 - weights.rand_like()).log() / weights
        times = (weights > 0).where(times, math.inf)
        if num_samples == 1:
            return self._leaf(times.argmin(-1, keepdim=True).uop)
        _, earliest = times.topk(num_samples, largest=False)
        return self._leaf(earliest.uop)

    def _draw_with_replacement(self, count: int) -> Self:
        """A binary search for the first cumulative weight above each draw."""
        cumulative, choices = self.double().cumsum(-1), self.shape[-1]
        draws = self.rand(*self.shape[:-1], count, dtype=dtypes.float64, device=self.device)
        draws = draws * cumulative.max(-1, keepdim=True)
        found = self.full(draws.shape, 0, dtypes.int32, self.device)
        for bit in reversed(range(bits_to_count(choices))):
            further = (found + (1 << bit)).minimum(choices - 1)
            passed = cumulative.gather(-1, (further - 1).maximum(0)) <= draws
            found = passed.where(further, found).contiguous()
        return found

    def dropout(self, p: float = 0.5) -> Self:
        """While training, zeroes each element with probability `p` and scales up the rest."""
        if not 0 <= p <= 1:
            raise ArgumentError(f"dropout: p must be from 0 to 1, got {p}")
        if p == 0 or not current().training:
            return self
        if p == 1:
            return self * 0
        kept = self._wrap(self._draw_uniform(self.shape, dtypes.float32, self.device)) >= p
        return kept.where(self * (1 / (1 - p)), 0)
