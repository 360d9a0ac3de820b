"""Pools, norms, losses, layers and custom gradients against NumPy."""

import math

import numpy as np
import pytest

from uopc import Context, Tensor, Variable, custom_gradient, jit, nn
from uopc.errors import GradientError, ShapeError

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)


def close(tensor, expected):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-4, atol=1e-5)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_pools_with_padding():
    x = normal(2, 7, 6)
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    pool = {"kernel_size": 3, "stride": 2, "padding": 1}
    close(Tensor(x).max_pool2d(**pool), np.nanmax(windows, (3, 4)))
    close(Tensor(x).avg_pool2d(**pool), np.nansum(windows, (3, 4)) / 9)
    close(Tensor(x).avg_pool2d(**pool, count_include_pad=False), np.nanmean(windows, (3, 4)))


def test_ceil_mode_keeps_a_partial_window():
    close(Tensor([1.0, 3, 5, 7, 9]).avg_pool2d((2,), ceil_mode=True), [2, 6, 9])


def test_the_first_of_equal_maxima_gets_the_gradient_and_the_index():
    x = Tensor([[1.0, 5, 2, 2], [5, 0, 2, 2]], requires_grad=True)
    maxima, indices = x.max_pool2d(return_indices=True)
    maxima.sum().backward()
    close(x.grad, [[0, 1, 1, 0], [0, 0, 0, 0]])
    close(maxima.max_unpool2d(indices), [[0, 5, 2, 0], [0, 0, 0, 0]])


def test_interpolate():
    x = Tensor([0.0, 4, 8])
    close(x.interpolate((5,), align_corners=True), [0, 2, 4, 6, 8])
    close(x.interpolate((6,)), [0, 1, 3, 5, 7, 8])
    close(x.interpolate((2,), "nearest"), [0, 4])
    close(x.interpolate((2,), "nearest-exact"), [0, 8])


def test_norms():
    x = normal(3, 4, 5) + 10
    close(nn.LayerNorm(5)(Tensor(x)), standardized(x, 2))
    close(nn.InstanceNorm(4)(Tensor(x)), standardized(x, 2))
    close(nn.GroupNorm(2, 4)(Tensor(x)), standardized(x.reshape(3, 2, 10), 2).reshape(x.shape))
    close(nn.RMSNorm(5)(Tensor(x)), x / np.sqrt((x * x).mean(2, keepdims=True)))


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jit"])
def test_batch_norm_tracks_statistics_only_in_training(wrap):
    layer, x = nn.BatchNorm(3, momentum=0.5), normal(8, 3) + 2
    norm = wrap(layer)
    with Context(TRAINING=1):
        for _ in range(3):
            close(norm(Tensor(x)), standardized(x, 0))
    mean, variance = x.mean(0) * 7 / 8, (1 + 7 * x.var(0, ddof=1)) / 8
    close(norm(Tensor(x)), (x - mean) / np.sqrt(variance + 1e-5))
    assert layer.num_batches_tracked.item() == 3


def test_batch_norm_takes_a_symbolic_batch():
    layer, x = nn.BatchNorm(2, momentum=1), normal(8, 2)
    with Context(TRAINING=1):
        result = layer(Tensor(x)[: Variable("batch", 2, 8).bind(5)])
    np.testing.assert_allclose(result.numpy(), standardized(x[:5], 0), atol=1e-5)
    close(layer.running_var, x[:5].var(0, ddof=1))


def test_cross_entropy_skips_ignored_labels():
    scores, labels = normal(4, 5), np.array([1, -1, 4, 0], np.int32)
    x = Tensor(scores, requires_grad=True)
    loss = x.sparse_categorical_crossentropy(Tensor(labels), label_smoothing=0.1)
    loss.backward()
    chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    targets, counted = np.eye(5)[labels] * 0.9 + 0.02, (labels >= 0)[:, None]
    close(loss, -(targets * np.log(chances) * counted).sum() / 3)
    close(x.grad, (chances - targets) * counted / 3)


def test_losses_stay_finite_at_the_extremes():
    close(Tensor([[1e4, -math.inf, 0]]).cross_entropy(Tensor([2])), 1e4)
    close(Tensor([0.0, 1]).binary_crossentropy(Tensor([1.0, 1]), "none"), [100, 0])
    close(Tensor([-1e4, 1e4]).binary_crossentropy_logits(Tensor([1.0, 1]), "none"), [1e4, 0])


@pytest.mark.parametrize("label", [3, -2, 2**32])
def test_a_bad_label_is_an_error_and_changes_no_weight(label):
    layer = nn.Linear(2, 3)
    before = layer.weight.numpy()
    optimizer = nn.optim.SGD(nn.state.get_parameters(layer), lr=1)
    layer(Tensor.ones(1, 2)).cross_entropy(Tensor([label])).backward()
    with pytest.raises(IndexError, match=r"out of range for 3 classes.*test_layers"):
        optimizer.step()
    close(layer.weight, before)


def test_embedding():
    layer = nn.Embedding(5, 3)
    close(layer(Tensor([[4, 0]])), layer.weight.numpy()[[[4, 0]]])
    for bad in -1, 5:
        with pytest.raises(IndexError, match="Embedding"):
            layer(Tensor([bad])).numpy()


def test_same_padding_keeps_the_size():
    layer = nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2))
    assert layer(Tensor.zeros(1, 2, 6, 7)).shape == (1, 3, 6, 7)


def test_a_causal_block_does_not_look_ahead():
    block, x = nn.TransformerBlock(8, 2), normal(2, 6, 8)
    close(block(Tensor(x[:, :4]), is_causal=True), block(Tensor(x), is_causal=True).numpy()[:, :4])


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.BatchNorm(3)(Tensor.zeros(2, 4)),
        lambda: nn.LayerNorm(3)(Tensor.zeros(3, 1)),
        lambda: nn.GroupNorm(2, 3),
        lambda: nn.Conv2d(3, 4, 1, groups=2),
        lambda: nn.MultiHeadAttention(8, 3),
        lambda: Tensor.zeros(4, 3).cross_entropy(Tensor([1, 2])),
        lambda: Tensor.zeros(4, 1).binary_crossentropy(Tensor.zeros(4)),
    ],
)
def test_shapes_that_do_not_fit(call):
    with pytest.raises(ShapeError):
        call()


def test_custom_gradient_replaces_the_rule():
    @custom_gradient(lambda grad, result, x, step, *, offset: (grad * x, None))
    def quantize(x, step, *, offset):
        return (x / step).round() * step + offset

    x, offset = Tensor([0.3, 1.9], requires_grad=True), Tensor([1.0, 1.0], requires_grad=True)
    y = quantize(x, 0.5, offset=offset)
    close(y, [1.5, 3])
    (first,) = y.sum().gradient(x)
    close(first, [0.3, 1.9])
    close(first.sum().gradient(x)[0], [1, 1])
    y.sum().backward()
    assert offset.grad is None


@pytest.mark.parametrize(
    ("rule", "error"),
    [(lambda grad, *_: grad.sum(), ShapeError), (lambda grad, *_: (grad, grad), GradientError)],
)
def test_a_custom_rule_is_checked(rule, error):
    x = Tensor([1.0, 2.0], requires_grad=True)
    y = custom_gradient(rule)(lambda x: x * 2)(x)
    with pytest.raises(error, match="the rule gave"):
        y.sum().backward()
