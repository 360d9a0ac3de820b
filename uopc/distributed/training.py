"""Data-parallel training: each rank has the whole model and a part of each batch."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from uopc import nn
from uopc.distributed.collectives import all_gather, all_reduce, broadcast
from uopc.distributed.world import WORLD, rank, size
from uopc.errors import ArgumentError
from uopc.ir.symbolic import elements
from uopc.nn.files import FileName
from uopc.nn.norms import all_but_channels, by_channel
from uopc.nn.optim.optimizers import Optimizer, OptimizerGroup
from uopc.tensor import Tensor, no_grad


class DataParallel(OptimizerGroup):
    """An optimiser that first averages the gradients over the ranks, in buckets.

    Making it gives every rank the parameters and the optimiser's state of rank 0. With
    `max_grad_norm`, the averaged gradients are clipped to that joint norm.
    """

    def __init__(
        self, optimizer: Optimizer, bucket_bytes: int = 16 << 20, max_grad_norm: float | None = None
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"DataParallel: expected an optimiser, got {type(optimizer).__name__}")
        if bucket_bytes < 1:
            raise ArgumentError(f"DataParallel: bucket_bytes must be 1 or more, got {bucket_bytes}")
        super().__init__(optimizer)
        self.bucket_bytes, self.max_grad_norm = bucket_bytes, max_grad_norm
        with no_grad():
            for tensor in nn.state.get_parameters(optimizer) if size() > 1 else ():
                tensor.assign(broadcast(tensor)).realize()

    def schedule_step(self) -> list[Tensor]:
        grads = [(p, grad) for p in self.params if size() > 1 and (grad := p.grad) is not None]
        with no_grad():
            for bucket in _buckets(grads, self.bucket_bytes):
                _average(bucket)
        if self.max_grad_norm is not None:
            nn.optim.clip_grad_norm_(self.params, self.max_grad_norm)
        return super().schedule_step()


def _buckets(
    grads: Sequence[tuple[Tensor, Tensor]], bucket_bytes: int
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """The last layers first, as their gradients are ready first."""
    for dtype, device in dict.fromkeys((grad.dtype, grad.device) for _, grad in grads):
        bucket, filled = [], 0
        for param, grad in reversed(grads):
            if (grad.dtype, grad.device) == (dtype, device):
                bucket.append((param, grad))
                if (filled := filled + elements(grad.shape) * dtype.itemsize) >= bucket_bytes:
                    yield bucket
                    bucket, filled = [], 0
        if bucket:
            yield bucket


def _average(bucket: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Replaces each parameter's gradient by its mean over the ranks, in one collective."""
    params, grads = zip(*bucket, strict=True)
    offsets = [0, *itertools.accumulate(elements(grad.shape) for grad in grads)]
    spans = [slice(start, stop) for start, stop in itertools.pairwise(offsets)]
    joined = Tensor.empty(offsets[-1], dtype=grads[0].dtype, device=grads[0].device)
    for grad, span in zip(grads, spans, strict=True):  # Not `cat`: each kernel keeps its own loops.
        joined[span] = grad.clone().contiguous().flatten()
    mean = all_reduce(joined, "mean")
    for param, grad, span in zip(params, grads, spans, strict=True):
        param.grad = mean[span].reshape(grad.shape).clone()


class BatchNorm(nn.BatchNorm):
    """`nn.BatchNorm` by the statistics of every rank's part of the batch together."""

    def _normalise_by_batch(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if size() == 1:
            return super()._normalise_by_batch(x, weight, bias)
        own_mean = x.mean(axes := all_but_channels(x))
        centred = x - by_channel(own_mean.detach(), x)  # The variance's gradient for it is zero.
        own_count = own_mean.full_like(math.prod(x.shape[:1] + x.shape[2:]))
        own = [own_mean, (centred * centred).mean(axes), own_count]
        # One collective, since each makes every rank wait for the slowest.
        every = all_gather(Tensor.stack(*[part.contiguous() for part in own])[None])
        means, variances, counts = every[:, 0], every[:, 1], every[:, 2].detach()
        shares = counts / (count := counts.sum(0))
        mean = (means * shares).sum(0)
        variance = ((variances + (means - mean).square()) * shares).sum(0)
        self._track(mean, variance, count)
        scale = (weight * (variance + self.eps).rsqrt()).contiguous()
        return (x - by_channel(mean.contiguous(), x)) * by_channel(scale, x) + by_channel(bias, x)


def safe_save(
    tensors: Mapping[str, Tensor], fn: FileName, metadata: Mapping[str, Any] | None = None
) -> None:
    """`nn.state.safe_save` on rank 0. Every rank calls it, and returns once the file is whole."""
    _on_rank_0(lambda: nn.state.safe_save(tensors, fn, metadata))


def safe_load(fn: FileName) -> dict[str, Tensor]:
    """`nn.state.safe_load` on rank 0. Every rank calls it, and gets the tensors."""
    loaded: dict[str, Tensor] = {}

    def load() -> list[Any]:
        loaded.update(nn.state.safe_load(fn))
        return [(name, x.shape, x.dtype.name) for name, x in loaded.items()]

    for name, shape, dtype in _on_rank_0(load):
        if WORLD is not None:
            own = loaded[name] if rank() == 0 else Tensor.empty(shape, dtype=dtype)
            loaded[name] = broadcast(own)
    return loaded


def _on_rank_0(work: Callable[[], Any]) -> Any:
    """Every rank gets the result, or an error. So hosts need share no folder for checkpoints."""
    if WORLD is None:
        return work()
    try:
        result = work() if rank() == 0 else None
    except Exception as error:
        WORLD.gather({"error": str(error)})
        raise
    if "error" in (outcome := WORLD.gather({"result": result})[0]):
        raise OSError(f"on rank 0: {outcome['error']}")
    return outcome["result"]
