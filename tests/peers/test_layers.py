"""Layers against PyTorch's, forward and backward."""

import numpy as np
import pytest
import torch

from uopc import Context, Tensor, nn

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)


def close(ours, theirs):
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=2e-4, atol=2e-5)


def share_weights(ours, theirs, rename=dict):
    with torch.no_grad():
        for param in theirs.parameters():
            param.copy_(torch.from_numpy(normal(*param.shape)) / 2)
    state = rename(theirs.state_dict())
    nn.state.load_state_dict(ours, {name: Tensor(value.numpy()) for name, value in state.items()})


def compare(ours, theirs, *shapes):
    """Runs both on the same inputs, and compares the results and the inputs' gradients."""
    arrays = [normal(*shape) for shape in shapes]
    inputs = [Tensor(array, requires_grad=True) for array in arrays]
    peers = [torch.tensor(array, requires_grad=True) for array in arrays]
    result, expected = ours(*inputs), theirs(*peers)
    seed = normal(*expected.shape)
    result.backward(Tensor(seed))
    expected.backward(torch.from_numpy(seed))
    close(result, expected)
    for x, peer in zip(inputs, peers, strict=True):
        close(x.grad, peer.grad)


LAYERS = [
    ("Linear", "Linear", (5, 3), {}, (2, 4, 5)),
    ("Linear", "Linear", (5, 3), {"bias": False}, (5,)),
    ("Conv1d", "Conv1d", (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2}, (2, 4, 9)),
    ("Conv2d", "Conv2d", (3, 4, (2, 3)), {"padding": "same", "dilation": (1, 2)}, (2, 3, 6, 7)),
    ("Conv2d", "Conv3d", (2, 3, (2, 2, 2)), {"padding": "valid"}, (1, 2, 3, 4, 3)),
    ("ConvTranspose1d", "ConvTranspose1d", (4, 2, 3, 2, 1, 1), {"groups": 2}, (2, 4, 5)),
    ("ConvTranspose2d", "ConvTranspose2d", (2, 3, 4, 2, 1), {}, (2, 2, 3, 4)),
    ("BatchNorm", "BatchNorm1d", (3,), {"momentum": 0.3}, (6, 3)),
    ("BatchNorm2d", "BatchNorm2d", (3,), {}, (4, 3, 5, 2)),
    ("BatchNorm2d", "BatchNorm2d", (3,), {"affine": False}, (4, 3, 5, 2)),
    ("BatchNorm3d", "BatchNorm3d", (2,), {}, (2, 2, 3, 2, 2)),
    ("GroupNorm", "GroupNorm", (2, 6), {}, (3, 6, 4, 2)),
    ("InstanceNorm", "InstanceNorm2d", (3,), {"affine": True}, (2, 3, 4, 5)),
    ("LayerNorm", "LayerNorm", ((4, 5),), {}, (3, 4, 5)),
    ("LayerNorm", "LayerNorm", (5,), {"elementwise_affine": False}, (3, 5)),
    ("RMSNorm", "RMSNorm", (6,), {"eps": 1e-6}, (2, 3, 6)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "peer", "args", "options", "shape"), LAYERS, ids=str)
def test_layer(name, peer, args, options, shape):
    ours, theirs = getattr(nn, name)(*args, **options), getattr(torch.nn, peer)(*args, **options)
    share_weights(ours, theirs)
    for training in True, False:
        theirs.train(training)
        with Context(TRAINING=training):
            compare(ours, theirs, shape)
    state = nn.state.get_state_dict(ours)
    for key, param in theirs.named_parameters():
        close(state[key].grad, param.grad)
    for key, buffer in theirs.named_buffers():
        close(state[key], buffer)


def test_layer_norm_over_channels():
    ours, theirs = nn.LayerNorm2d(3), torch.nn.LayerNorm(3)
    share_weights(ours, theirs)
    compare(ours, lambda x: theirs(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), (2, 3, 4, 5))


def test_embedding_adds_the_gradients_of_repeated_rows():
    ours, theirs, ids = nn.Embedding(7, 4), torch.nn.Embedding(7, 4), [[1, 6, 1], [0, 1, 3]]
    share_weights(ours, theirs)
    compare(lambda x: ours(Tensor(ids)) * x, lambda x: theirs(torch.tensor(ids)) * x, (2, 3, 4))
    close(ours.weight.grad, theirs.weight.grad)


def test_lstm_cell_over_two_steps():
    ours, theirs = nn.LSTMCell(3, 4), torch.nn.LSTMCell(3, 4)
    share_weights(ours, theirs)
    compare(
        lambda x, y: sum(ours(y, ours(x))), lambda x, y: sum(theirs(y, theirs(x))), *[(2, 3)] * 2
    )
    close(ours.weight_hh.grad, theirs.weight_hh.grad)


def split_projections(state):
    renamed = {}
    for name, value in state.items():
        prefix, joint, kind = name.replace("self_attn", "attention").partition("in_proj_")
        if joint:
            parts = zip("qkv", value.chunk(3), strict=True)
            renamed |= {f"{prefix}{letter}_proj.{kind}": part for letter, part in parts}
        else:
            renamed[prefix] = value
    return renamed


def test_cross_attention_with_a_mask():
    ours, theirs = nn.MultiHeadAttention(8, 2), torch.nn.MultiheadAttention(8, 2, batch_first=True)
    share_weights(ours, theirs, split_projections)
    visible = np.tri(3, 5, 1, dtype=bool)
    compare(
        lambda q, k, v: ours(q, k, v, attn_mask=Tensor(visible)),
        lambda q, k, v: theirs(q, k, v, attn_mask=torch.from_numpy(~visible))[0],
        (2, 3, 8), (2, 5, 8), (2, 5, 8),
    )  # fmt: skip


@pytest.mark.parametrize("prenorm", [True, False])
def test_causal_transformer_block(prenorm):
    ours = nn.TransformerBlock(8, 2, 12, activation=Tensor.relu, prenorm=prenorm)
    theirs = torch.nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, norm_first=prenorm)
    share_weights(ours, theirs, split_projections)
    hidden = torch.ones(5, 5, dtype=torch.bool).triu(1)
    compare(lambda x: ours(x, is_causal=True), lambda x: theirs(x, hidden), (2, 5, 8))
    close(ours.linear1.weight.grad, theirs.linear1.weight.grad)
