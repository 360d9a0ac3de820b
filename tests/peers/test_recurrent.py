"""Recurrent layers against PyTorch's: outputs, last states and every gradient."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from uopc import Tensor, jit, nn
from uopc.tensor.pytree import leaves_of

RNG = np.random.default_rng(0)


def pair(kind, **options):
    torch.manual_seed(0)
    ours, theirs = (getattr(library, kind)(3, 5, **options) for library in (nn, torch.nn))
    assert list(nn.state.get_state_dict(ours)) == list(theirs.state_dict())
    nn.state.load_state_dict(ours, {k: Tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    return ours, theirs


def with_gradients(results, x, parameters):
    results = leaves_of(results)
    sum((result * 2).sin().sum() for result in results).backward()
    return [*results, x.grad, *(parameter.grad for parameter in parameters)]


def assert_same(got, expected):
    Tensor.realize(*got)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), 2e-4, 2e-5)


def inputs(*shape):
    array = RNG.standard_normal(shape, np.float32)
    return Tensor(array, requires_grad=True), torch.tensor(array, requires_grad=True)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}, (6, 2, 3)),
        ("LSTM", {"proj_size": 2, "batch_first": True}, (2, 6, 3)),
        ("LSTM", {"bias": False}, (6, 3)),
        ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 6, 3)),
        ("GRU", {"bias": False}, (1, 3)),
        ("GRUCell", {}, (4, 3)),
    ],
)
def test_a_layer_continues_from_its_own_state(kind, options, shape):
    def twice(layer, x):
        first = layer(x)
        return layer(x * 2, first if kind == "GRUCell" else first[1])

    (ours, theirs), (x, peer) = pair(kind, **options), inputs(*shape)
    got = with_gradients(twice(ours, x), x, nn.state.get_parameters(ours))
    assert_same(got, with_gradients(twice(theirs, peer), peer, theirs.parameters()))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_lengths_are_those_of_a_packed_sequence(kind):
    ours, theirs = pair(kind, bidirectional=True)
    parameters = nn.state.get_parameters(ours)

    @jit
    def run(x, lengths):
        for parameter in parameters:
            parameter.grad = None
        return with_gradients(ours(x, lengths=lengths), x, parameters)

    for lengths in [2, 5, 1], [7, 3, 3], [1, 4, 9]:
        x, peer = inputs(max(lengths), 3, 3)
        theirs.zero_grad()
        output, state = theirs(pack_padded_sequence(peer, lengths, enforce_sorted=False))
        expected = pad_packed_sequence(output)[0], state
        assert_same(run(x, Tensor(lengths)), with_gradients(expected, peer, theirs.parameters()))
