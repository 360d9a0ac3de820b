"""Plans keep few values alive, and lazy results do not hoard."""

import numpy as np
import pytest

from tests.support.jitting import ramp
from uopc import GlobalCounters, Tensor, checkpoint, jit, nn, profile
from uopc.engine.storage import memory_in_use
from uopc.tensor import hoarding


def ones(*shape, **options):
    return Tensor(np.ones(shape, np.float32), **options)


def peak_of(action):
    before = memory_in_use()
    with profile() as profiled:
        action()
    return profiled.data.peak_bytes - before


READS = {
    "index": lambda x: [x[t] for t in range(64)],
    "iteration over a transpose": lambda x: list(x.transpose(0, 1)),
    "split": lambda x: x.split(1),
    "lookup": lambda x: [x[Tensor([t])] for t in range(64)],
}


@pytest.mark.parametrize("name", READS)
def test_gradients_of_slices_add_into_one_buffer(name):
    x = ones(64, 64, 16, requires_grad=True)
    loss = sum((part * (n + 2)).sum() for n, part in enumerate(READS[name](x)))
    GlobalCounters.reset()
    loss.backward()
    assert peak_of(x.grad.realize) < 3 * x.nbytes()
    assert GlobalCounters.global_mem < 12 * x.nbytes()
    slopes = x.grad.transpose(0, 1) if "transpose" in name else x.grad
    assert slopes.mean((1, 2)).tolist() == list(range(2, 66))


def test_written_steps_take_linear_time_and_memory():
    x = ones(64, 1024, requires_grad=True)
    states = Tensor.zeros(64, 1024)
    for t in range(1, 64):
        states[t] = (states[t - 1] + x[t]) * 0.5
    GlobalCounters.reset()
    (slope,) = states.sum().gradient(x)
    assert peak_of(slope.realize) < 8 * x.nbytes()
    assert GlobalCounters.global_mem < 30 * x.nbytes()
    np.testing.assert_allclose(slope.numpy()[1:, 0], 1 - 0.5 ** np.arange(63, 0, -1))


def test_stacks_of_any_length_share_their_kernels():
    parts, counts = [ramp(3, 5).realize() for _ in range(204)], []
    for length in 200, 201, 202, 204:
        before = GlobalCounters.compile_count
        assert Tensor.stack(*parts[:length]).numpy().shape == (length, 3, 5)
        counts.append(GlobalCounters.compile_count - before)
    assert counts[0] <= 3
    assert counts[1:] == [0, 0, 0]


def test_parts_of_many_lengths_share_their_kernels():
    arrays = [np.full((2, n, 3), n, np.float32) for n in range(1, 100)]
    before = GlobalCounters.compile_count
    joined = Tensor.cat(*map(Tensor, arrays), dim=1).numpy()
    assert GlobalCounters.compile_count - before <= 3
    np.testing.assert_array_equal(joined, np.concatenate(arrays, 1))


def residual_blocks(wrap, dropout):
    weights = [ones(*shape, requires_grad=True) for shape in [(8, 1024), (1024, 8)] * 12]
    optimizer = nn.optim.SGD(weights, 0)
    block = wrap(lambda h, a, b: h + (h @ a).tanh().dropout(dropout) @ b)

    @jit
    def step(h):
        optimizer.zero_grad()
        for a, b in zip(weights[::2], weights[1::2], strict=True):
            h = block(h, a, b)
        h.square().mean().backward()
        optimizer.step()

    with Tensor.train():
        return peak_of(lambda: step(ones(2048, 8))) / (2048 * 1024 * 4)


def test_training_keeps_one_activation_for_each_block():
    assert residual_blocks(lambda function: function, 0) < 14
    assert residual_blocks(lambda function: function, 0.1) < 19  # And a mask of bytes.


def test_a_checkpoint_keeps_none():
    assert residual_blocks(checkpoint, 0.1) < 4


@pytest.mark.parametrize("jitted", [False, True])
def test_a_pending_read_of_a_row_keeps_no_copy_of_the_table(jitted):
    table, reads = ones(1024, 512), []
    add_one = (jit if jitted else lambda function: function)(lambda: table.assign(table + 1))
    before = memory_in_use()
    for step in range(5):
        reads += [table[step] * 2, table[:, step].clone()]
        add_one().realize()
    assert memory_in_use() - before < table.nbytes() // 4
    assert [x.mean().item() for x in reads] == [n * k for n in range(1, 6) for k in (2, 1)]


def test_a_running_total_keeps_only_the_last_batches(monkeypatch):
    monkeypatch.setattr(hoarding, "MIN_GROWTH", 1 << 20)
    monkeypatch.setattr(hoarding, "_least_in_use", before := memory_in_use())
    weight, total, tracked = ones(4, requires_grad=True), 0.0, 0.0
    batch_bytes = max(1 << 17, before // 32)
    for step in range(64):
        total = total + ones(batch_bytes // 4).mean()
        tracked = tracked + (weight * ones(4096, 4)).mean() if step < 5 else tracked
        assert memory_in_use() - before < 16 * batch_bytes
    assert total.item() == pytest.approx(64)
    assert tracked.gradient(weight)[0].tolist() == [1.25] * 4


def test_a_profile_says_what_makes_up_the_peak():
    x = ones(1024, 1024)
    with profile() as profiled:
        hidden = (x @ x).relu()
        (hidden @ hidden).sum().realize()
    largest = profiled.data.peak_buffers[0]
    assert (largest.file, largest.type, largest.bytes) == (__file__, "float32[1024, 1024]", 4 << 20)
    assert "in other tensors" in str(profiled)


def test_an_explanation_folds_repeated_launches_and_names_slices():
    x = ones(100, 4, requires_grad=True)
    (slope,) = sum(row.sin().sum() for row in x).gradient(x)
    text = str(slope.explain())
    assert len(text.splitlines()) < 40
    assert "more launches" in text
    assert "slice.grad" in text


@pytest.mark.parametrize(("size", "step"), [(400, 160), (7, 2), (6, 3)])
def test_the_gradient_of_windows_is_linear_in_their_taps(size, step):
    x = ones(2, 4001, 3, requires_grad=True)
    frames = x.unfold(1, size, step)
    seed = np.random.default_rng(0).integers(0, 9, frames.shape).astype(np.float32)
    expected = np.zeros(x.shape)
    for window in range(frames.shape[1]):
        expected[:, window * step :][:, :size] += seed[:, window].transpose(0, 2, 1)
    (slope,) = (frames * Tensor(seed)).sum().gradient(x)
    GlobalCounters.reset()
    np.testing.assert_array_equal(slope.numpy(), expected)
    assert GlobalCounters.global_ops < 10 * seed.size
