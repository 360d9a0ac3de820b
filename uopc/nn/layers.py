"""Linear, convolution and embedding layers, and recurrent cells."""

import math
from collections.abc import Sequence

from uopc.dtype import DTypeLike, to_dtype
from uopc.errors import ArgumentError, DTypeError, ShapeError
from uopc.tensor import Tensor
from uopc.tensor.ops.windows import Padding, Sizes, per_axis
from uopc.tensor.sizes import same_shape


def uniform_init(*shape: int, fan_in: int) -> Tensor:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Tensor.uniform(*shape, low=-bound, high=bound)


def set_dtype(layer: object, dtype: DTypeLike | None) -> None:
    """Converts the float tensors that a layer has just made."""
    if dtype is None:
        return
    if not (dtype := to_dtype(dtype)).is_float:
        raise DTypeError(f"{type(layer).__name__}: expected a float dtype, got {dtype.name}")
    for name, old in vars(layer).items():
        if isinstance(old, Tensor) and old.dtype.is_float:
            new = old.detach().cast(dtype).clone().requires_grad_(old.requires_grad)
            setattr(layer, name, new.is_param_(old.is_param))


class Linear:
    """`x @ weight.T + bias` over the last axis."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.weight = uniform_init(out_features, in_features, fan_in=in_features)
        self.bias = uniform_init(out_features, fan_in=in_features) if bias else None
        set_dtype(self, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.transpose(), self.bias)


class _Convolution:
    _axes = 2  # For a `kernel_size` that is one number.

    def _set_up(
        self, first: int, second: int, kernel_size: Sizes, groups: int, bias_size: int | None
    ) -> None:
        """Makes a weight of shape (first, second / groups, *kernel_size)."""
        name = type(self).__name__
        if groups < 1 or first % groups or second % groups:
            raise ShapeError(f"{name}: groups={groups} must divide {first} and {second} channels")
        count = len(kernel_size) if isinstance(kernel_size, Sequence) else self._axes
        self.kernel_size, self.groups = per_axis(name, "kernel_size", kernel_size, count), groups
        fan_in = second // groups * math.prod(self.kernel_size)
        self.weight = uniform_init(first, second // groups, *self.kernel_size, fan_in=fan_in)
        self.bias = None if bias_size is None else uniform_init(bias_size, fan_in=fan_in)


class Conv2d(_Convolution):
    """A convolution over two axes, or as many as `kernel_size` has.

    `padding` is as in `Tensor.conv2d`, or "same" or "valid".
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_up(out_channels, in_channels, kernel_size, groups, out_channels if bias else None)
        self.stride, self.dilation = stride, dilation
        self.padding = self._named_padding(padding) if isinstance(padding, str) else padding
        set_dtype(self, dtype)

    def _named_padding(self, padding: str) -> Padding:
        name, count = type(self).__name__, len(self.kernel_size)
        if padding.lower() == "valid":
            return 0
        if padding.lower() != "same":
            raise ArgumentError(f"{name}: padding is sizes, 'same' or 'valid', got {padding!r}")
        if max(per_axis(name, "stride", self.stride, count)) > 1:
            raise ArgumentError(f"{name}: padding='same' needs a stride of 1, got {self.stride}")
        dilations = per_axis(name, "dilation", self.dilation, count)
        pads = [gap * (size - 1) for gap, size in zip(dilations, self.kernel_size, strict=True)]
        return tuple([side for pad in pads[::-1] for side in (pad // 2, pad - pad // 2)])

    def __call__(self, x: Tensor) -> Tensor:
        geometry = (self.stride, self.dilation, self.padding)
        return x.conv2d(self.weight, self.bias, self.groups, *geometry)


class Conv1d(Conv2d):
    """A convolution over one axis."""

    _axes = 1


class ConvTranspose2d(_Convolution):
    """A transposed convolution over two axes, or as many as `kernel_size` has."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_up(in_channels, out_channels, kernel_size, groups, out_channels if bias else None)
        self.stride, self.dilation = stride, dilation
        self.padding, self.output_padding = padding, output_padding
        set_dtype(self, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        geometry = (self.stride, self.dilation, self.padding, self.output_padding)
        return x.conv_transpose2d(self.weight, self.bias, self.groups, *geometry)


class ConvTranspose1d(ConvTranspose2d):
    """A transposed convolution over one axis."""

    _axes = 1


class Embedding:
    """A row of `weight` for each index. One outside 0 to `vocab_size - 1` is an IndexError."""

    def __init__(self, vocab_size: int, embed_size: int, *, dtype: DTypeLike | None = None) -> None:
        self.weight = Tensor.glorot_uniform(vocab_size, embed_size)
        set_dtype(self, dtype)

    def __call__(self, idx: Tensor) -> Tensor:
        if not idx.dtype.is_int:
            raise DTypeError(f"Embedding: indices must be integers, got {idx.dtype}")
        rows = self.weight.shape[0]
        assert isinstance(rows, int)
        return self.weight[idx._checked_index("Embedding", rows, negatives=False)]


def lstm_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def gru_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> Tensor:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        part.chunk(3, -1) for part in (from_input, from_hidden)
    )
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (hidden - new)


def _zero_state(x: Tensor, weight: Tensor) -> Tensor:
    return Tensor.zeros(*x.shape[:-1], weight.shape[1], dtype=x.dtype, device=x.device)


class LSTMCell:
    """One step of a long short-term memory, with gates in the order input, forget, cell, output."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.weight_ih = uniform_init(4 * hidden_size, input_size, fan_in=hidden_size)
        self.weight_hh = uniform_init(4 * hidden_size, hidden_size, fan_in=hidden_size)
        self.bias_ih = Tensor.zeros(4 * hidden_size) if bias else None
        self.bias_hh = Tensor.zeros(4 * hidden_size) if bias else None
        set_dtype(self, dtype)

    def __call__(self, x: Tensor, hc: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The next hidden state and cell, from the last ones or from zeros."""
        hidden, cell = [_zero_state(x, self.weight_hh)] * 2 if hc is None else hc
        gates = x.linear(self.weight_ih.T, self.bias_ih)
        return lstm_step(gates + hidden.linear(self.weight_hh.T, self.bias_hh), cell)


class GRUCell:
    """One step of a gated recurrent unit, with gates in the order reset, update, new."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.weight_ih = uniform_init(3 * hidden_size, input_size, fan_in=hidden_size)
        self.weight_hh = uniform_init(3 * hidden_size, hidden_size, fan_in=hidden_size)
        self.bias_ih = uniform_init(3 * hidden_size, fan_in=hidden_size) if bias else None
        self.bias_hh = uniform_init(3 * hidden_size, fan_in=hidden_size) if bias else None
        set_dtype(self, dtype)

    def __call__(self, x: Tensor, hx: Tensor | None = None) -> Tensor:
        """The next hidden state, from the last one or from zeros."""
        hidden = _zero_state(x, self.weight_hh) if hx is None else hx
        if not same_shape(hidden.shape[:-1], x.shape[:-1]):
            raise ShapeError(
                f"GRUCell: the input {x.shape} and state {hidden.shape} differ in rows"
            )
        from_input = x.linear(self.weight_ih.T, self.bias_ih)
        return gru_step(from_input, hidden.linear(self.weight_hh.T, self.bias_hh), hidden)
