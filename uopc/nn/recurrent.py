"""Recurrent layers over whole sequences, with PyTorch's gates and parameter names."""

from collections.abc import Sequence
from typing import Any

from uopc.dtype import DTypeLike, promote
from uopc.errors import ArgumentError, DTypeError, ShapeError
from uopc.nn.layers import gru_step, lstm_step, set_dtype, uniform_init
from uopc.tensor import Tensor
from uopc.tensor.sizes import same_shape, same_size
from uopc.tensor.subgraphs import scan

States = Sequence[Tensor]


def masked_step(before: States, after: States, is_live: Tensor | None) -> tuple[States, Tensor]:
    """The next states and the output. A row that has ended keeps its states, and outputs 0."""
    if is_live is None:
        return after, after[0]
    kept = [is_live.where(*pair) for pair in zip(after, before, strict=True)]
    return kept, is_live.where(after[0], 0)


class _Recurrent:
    """Stacked layers, each in one or both directions. A subclass gives the step."""

    _gates: int

    def _set_up(
        self, input_size: int, hidden_size: int, num_layers: int, bias: bool, batch_first: bool,
        dropout: float, bidirectional: bool, proj_size: int = 0,
    ) -> None:  # fmt: skip
        name = type(self).__name__
        if min(hidden_size, num_layers) < 1 or not 0 <= proj_size < hidden_size:
            raise ArgumentError(
                f"{name}: expected num_layers > 0 and hidden_size > proj_size >= 0, "
                f"got {num_layers}, {hidden_size} and {proj_size}"
            )
        if not 0 <= dropout <= 1:
            raise ArgumentError(f"{name}: dropout {dropout} is not in [0, 1]")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.bidirectional, self.proj_size = bidirectional, proj_size
        rows, width = self._gates * hidden_size, proj_size or hidden_size
        for layer in range(num_layers):
            columns = width * (1 + bidirectional) if layer else input_size
            shapes = {"weight_ih": [rows, columns], "weight_hh": [rows, width]}
            shapes |= {"bias_ih": [rows], "bias_hh": [rows]} if bias else {}
            shapes |= {"weight_hr": [proj_size, hidden_size]} if proj_size else {}
            for suffix in self._suffixes(layer):
                for kind, shape in shapes.items():
                    setattr(self, kind + suffix, uniform_init(*shape, fan_in=hidden_size))

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _from_input(self, x: Tensor, suffix: str) -> Tensor:
        """The part of the gates that needs no state, for all steps at once."""
        return x.linear(
            getattr(self, "weight_ih" + suffix).T, getattr(self, "bias_ih" + suffix, None)
        )

    def _step(self, states: States, from_input: Tensor, suffix: str) -> States:
        raise NotImplementedError

    def _run(
        self, x: Tensor, initial: States | None, widths: Sequence[int], lengths: Any
    ) -> tuple[Tensor, list[Tensor]]:
        name, is_batched = type(self).__name__, x.ndim == 3
        if x.ndim not in (2, 3) or not same_size(x.shape[-1], self.input_size):
            raise ShapeError(
                f"{name}: expected 2 or 3 axes, the last of {self.input_size}, got {x.shape}"
            )
        x = x.unsqueeze(1) if not is_batched else x.transpose(0, 1) if self.batch_first else x
        count, batch = self.num_layers * (1 + self.bidirectional), x.shape[1]
        shapes = [(count, batch, width) if is_batched else (count, width) for width in widths]
        if initial is None:
            initial = [Tensor.zeros(shape, dtype=x.dtype, device=x.device) for shape in shapes]
        if not all(isinstance(state, Tensor) for state in initial):
            raise TypeError(f"{name}: hx must be {'two tensors' if widths[1:] else 'one tensor'}")
        given = [state.shape for state in initial]
        if len(given) != len(shapes) or not all(map(same_shape, given, shapes)):
            raise ShapeError(f"{name}: expected states of the shapes {shapes}, got {given}")
        starts = [state if is_batched else state.unsqueeze(1) for state in initial]
        is_live = None if lengths is None else self._live_steps(x, lengths)
        lasts: list[States] = []
        for layer in range(self.num_layers):
            x, outputs = x.dropout(self.dropout) if layer else x, []
            for suffix in self._suffixes(layer):
                last, output = self._scan(x, [s[len(lasts)] for s in starts], is_live, suffix)
                lasts.append(last)
                outputs.append(output)
            x = outputs[0].cat(*outputs[1:], dim=2) if self.bidirectional else outputs[0]
        finals = [Tensor.stack(*states) for states in zip(*lasts, strict=True)]
        if not is_batched:
            return x.squeeze(1), [state.squeeze(1) for state in finals]
        return x.transpose(0, 1) if self.batch_first else x, finals

    def _live_steps(self, x: Tensor, lengths: Any) -> Tensor:
        """For (step, row, 1), whether the step is within the row's length."""
        name, (steps, batch, _) = type(self).__name__, x.shape
        lengths = (lengths if isinstance(lengths, Tensor) else Tensor(lengths)).to(x.device)
        if not lengths.dtype.is_int:
            raise DTypeError(f"{name}: lengths must be integers, got {lengths.dtype}")
        if lengths.ndim > 1 or not same_size((lengths := lengths.flatten()).shape[0], batch):
            raise ShapeError(
                f"{name}: expected a length for each of {batch} rows, got {lengths.shape}"
            )
        failed = (lengths < 0) | (lengths > steps)
        lengths = lengths._check(failed, f"{name}: a length is not from 0 to the {steps} steps")
        is_live: Tensor = x._positions(0)[:, :, :1] < lengths.unsqueeze(1)
        return is_live

    def _scan(
        self, x: Tensor, start: States, is_live: Tensor | None, suffix: str
    ) -> tuple[States, Tensor]:
        def step(states: States, row: tuple[Tensor, Tensor | None]) -> tuple[States, Tensor]:
            return masked_step(states, self._step(states, row[0], suffix), row[1])

        # Padding may hold anything, and a NaN there would reach the weights' gradients.
        from_input = self._from_input(x if is_live is None else is_live.where(x, 0), suffix)
        dtype = promote(x.dtype, getattr(self, "weight_ih" + suffix).dtype)  # Despite autocast.
        start = [state.cast(dtype) for state in start]
        return scan(step, start, (from_input, is_live), reverse=suffix.endswith("reverse"))


class LSTM(_Recurrent):
    """A long short-term memory over (step, batch, feature), or (step, feature).

    A call returns the last layer's outputs, and the last hidden states and cells of all layers.
    With `lengths`, each row stops at its own length, and its later outputs are 0.
    """

    _gates = 4

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True,
        batch_first: bool = False, dropout: float = 0.0, bidirectional: bool = False,
        proj_size: int = 0, *, dtype: DTypeLike | None = None,
    ) -> None:  # fmt: skip
        sizes = input_size, hidden_size, num_layers
        self._set_up(*sizes, bias, batch_first, dropout, bidirectional, proj_size)
        set_dtype(self, dtype)

    def __call__(
        self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None, lengths: Any = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        widths = self.proj_size or self.hidden_size, self.hidden_size
        output, (hidden, cell) = self._run(x, hx, widths, lengths)
        return output, (hidden, cell)

    def _from_input(self, x: Tensor, suffix: str) -> Tensor:
        gates = super()._from_input(x, suffix)
        return gates + getattr(self, "bias_hh" + suffix) if self.bias else gates

    def _step(self, states: States, from_input: Tensor, suffix: str) -> States:
        hidden, cell = states
        hidden, cell = lstm_step(from_input + hidden @ getattr(self, "weight_hh" + suffix).T, cell)
        return hidden @ getattr(self, "weight_hr" + suffix).T if self.proj_size else hidden, cell


class GRU(_Recurrent):
    """A gated recurrent unit, called as `LSTM` is. Its state is one tensor."""

    _gates = 3

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True,
        batch_first: bool = False, dropout: float = 0.0, bidirectional: bool = False,
        *, dtype: DTypeLike | None = None,
    ) -> None:  # fmt: skip
        self._set_up(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        set_dtype(self, dtype)

    def __call__(
        self, x: Tensor, hx: Tensor | None = None, lengths: Any = None
    ) -> tuple[Tensor, Tensor]:
        output, (hidden,) = self._run(x, None if hx is None else [hx], [self.hidden_size], lengths)
        return output, hidden

    def _step(self, states: States, from_input: Tensor, suffix: str) -> States:
        weight, bias = getattr(self, "weight_hh" + suffix), getattr(self, "bias_hh" + suffix, None)
        return [gru_step(from_input, states[0].linear(weight.T, bias), states[0])]
