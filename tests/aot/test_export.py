"""An exported function does from C what it does in Python, and refuses what it cannot do."""

import functools
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.aot.library import Exported, Refused
from tests.support.paths import FIXTURES
from uopc import Tensor, Variable, export, jit, nn, scan
from uopc.aot import cpus
from uopc.errors import ExportError
from uopc.opt import Target

rng = np.random.default_rng(0)
is_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")


def normal(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def exported(folder, function, *args, **options):
    examples = [Tensor(x) if isinstance(x, np.ndarray) else x for x in args]
    export(function, examples, folder, **options)
    return Exported(folder)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    linear, folder = nn.Linear(256, 256), tmp_path_factory.mktemp("layer")
    function = jit(lambda x: linear(x).softmax(), varying={"x": {0: "batch"}})
    export(function, [Tensor(normal(8, 256))], folder, name="layer")
    return jit(function._function), folder


def test_the_example_gets_the_same_bits_and_other_sizes_the_same_values(layer):
    function, folder = layer
    model = Exported(folder)
    np.testing.assert_array_equal(model(x := normal(8, 256))[0], function(Tensor(x)).numpy())
    for batch in 1, 3, 700, 2:
        (y,) = model(x := normal(batch, 256))
        np.testing.assert_allclose(y, function(Tensor(x)).numpy(), rtol=1e-4, strict=True)
    model.close()


def test_main_builds_without_warnings_and_needs_no_environment(layer):
    _, folder = layer
    flags = "-Wall", "-Wextra", "-Werror", "-pedantic", "-std=c99", "-pthread", "-lm"
    subprocess.run(["cc", "main.c", "layer.o", *flags, "-o", "demo"], cwd=folder, check=True)
    printed = subprocess.check_output([folder / "demo"], cwd=folder, env={}, text=True)
    assert printed == "output 0 has the shape [8, 256]\n"
    assert "x: float32[batch, 256]" in (folder / "layer.h").read_text()


def test_a_caller_of_version_1_still_works(tmp_path):
    export(lambda x: x * 2, [Tensor(normal(3))], tmp_path, name="twice")
    command = "cc", FIXTURES / "export-v1.c", "twice.o", "-pthread", "-lm"
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], cwd=tmp_path).returncode == 0


def test_an_output_can_be_the_next_input(layer):
    function, folder = layer
    model, y = Exported(folder), normal(5, 256)
    expected = Tensor(y)
    for _ in range(3):
        (y,), expected = model(y), function(expected)
    np.testing.assert_allclose(y, expected.numpy(), rtol=1e-4)


def test_threads_run_models_of_their_own(layer):
    function, folder = layer
    inputs = [normal(200 + n, 256) for n in range(4)]
    models = [Exported(folder, threads=n) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda model, x: [model(x) for _ in range(20)][-1], models, inputs)
    for (y,), x in zip(results, inputs, strict=True):
        np.testing.assert_allclose(y, function(Tensor(x)).numpy(), rtol=1e-4)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (normal(2, 255), r"axis 1 of input 0 \(x\) must be 256"),
        (normal(0, 256), "batch must be from 1 to"),
        (normal(256), "must have rank 2"),
        (normal(2, 256).astype(np.float64), "must be float32"),
        (np.ndarray((1, 256), np.float32, bytearray(1025), 1), "aligned to 4 bytes"),
    ],
)
def test_wrong_inputs_are_refused(layer, x, message):
    with pytest.raises(Refused, match=message):
        Exported(layer[1])(x)


def test_wrong_weights_are_refused(layer, tmp_path):
    data, path = (layer[1] / "layer.weights").read_bytes(), tmp_path / "weights"
    with pytest.raises(Refused, match="cannot read"):
        Exported(layer[1], path)
    for damaged in b"", data[:-64], data[:20] + bytes(8) + data[28:]:
        path.write_bytes(damaged)
        with pytest.raises(Refused, match="cut short, or comes from another export"):
            Exported(layer[1], path)


def test_each_model_has_its_own_state_and_exporting_changes_none(tmp_path):
    total = Tensor([1.0, 2.0])

    def accumulate(x, position):
        total.assign(total + x[position])
        x[0] = -1
        return {"total": total, "same": x, "noise": Tensor.rand(2)}

    Tensor.manual_seed(3)
    first = exported(tmp_path, accumulate, normal(4), Variable("position", 0, 3).bind(1))
    assert total.tolist() == [1, 2]
    draws, x = [Tensor.rand(2).tolist() for _ in range(2)], np.float32([10, 20, 30, 40])
    assert [y.tolist() for y in first(x, np.int64(2))] == [[31, 32], [-1, 20, 30, 40], draws[0]]
    with pytest.raises(Refused, match="position must be from 0 to 3"):
        first(x, np.int64(4))
    assert [y.tolist() for y in first(x, np.int64(0))] == [[30, 31], [-1, 20, 30, 40], draws[1]]
    assert Exported(tmp_path)(x, np.int64(1))[0].tolist() == [21, 22]


def test_a_training_step(tmp_path):
    weight = Tensor.zeros(3, requires_grad=True)
    optimizer = nn.optim.SGD([weight], 0.2, momentum=0.5)

    @Tensor.train()
    def step(x, y):
        optimizer.zero_grad()
        (loss := (x @ weight - y).square().mean()).backward()
        optimizer.step()
        return loss

    x, y = normal(16, 3), normal(16)
    model = exported(tmp_path, step, x, y)
    losses = [model(x, y)[0].item() for _ in range(4)]
    assert losses == pytest.approx([step(Tensor(x), Tensor(y)).item() for _ in range(4)], 1e-5)


def test_loops_index_checks_and_sizes_that_depend_on_data(tmp_path):
    table = Tensor(values := normal(10))

    def function(ids):
        _, sums = scan(lambda total, x: (total + x, total + x), Tensor(0.0), table[ids])
        return sums[ids > 4] * 2

    model = exported(tmp_path, jit(function, varying={"ids": {0: "n"}}), np.int32([1, 7, 9]))
    for ids in map(np.int32, ([5], [0, 1], [9, 2, 8, 8, 3, 6], [1, 7, 9])):
        np.testing.assert_allclose(model(ids)[0], values[ids].cumsum()[ids > 4] * 2, rtol=1e-5)
    with pytest.raises(Refused, match="out of"):
        model(np.int32([1, 10]))


def test_a_branch_on_a_size_is_checked(tmp_path):
    def function(x):
        return x * 2 if x.shape[0] > 10 else x * 3 if x.shape[0] > 4 else -x

    model = exported(tmp_path, jit(function, varying={"x": {0: "n"}}), normal(20))
    assert model(np.ones(11, np.float32))[0].tolist() == [2] * 11
    assert model(np.ones(1, np.float32))[0].tolist() == [-1]
    with pytest.raises(Refused, match="exported for sizes with 10 < n"):
        model(normal(5))


def test_sizes_that_overflow_are_refused(tmp_path):
    def cube(x):
        return x[:, None, None] + x[:, None] + x

    model = exported(tmp_path, jit(cube, varying={"x": {0: "n"}}), normal(3))
    with pytest.raises(Refused, match="too large"):
        model(np.zeros(1 << 22, np.float32))
    with pytest.raises(Refused, match="not enough memory"):
        model(np.zeros(1 << 18, np.float32))
    assert model(np.ones(2, np.float32))[0].sum() == 24


def test_sizes_are_computed_as_in_python(tmp_path):
    def function(x):
        n = x.shape[0]
        return Tensor.ones((5 - n) // 3 % 4 + 1, (7 - 2 * n) % 5 + 1), x[2:] + 1, x[:3] + 1

    model = exported(tmp_path, jit(function, varying={"x": {0: "n"}}), normal(9))
    for x in map(normal, range(1, 16)):
        assert [y.shape for y in model(x)] == [y.shape for y in function(Tensor(x))]


def test_varying_axes_are_found_behind_objects_and_partials(tmp_path):
    class Outer:
        @functools.partial(jit, varying={"x": {0: "n"}, "y": {0: "k"}})
        def __call__(self, x, y):
            return x[:, None] * y

    for number, function in enumerate([Outer(), functools.partial(Outer().__call__)]):
        model = exported(tmp_path / str(number), function, x := Tensor(normal(3)), x)
        assert model(normal(2), normal(5))[0].shape == (2, 5)


def accumulating():
    weight = Tensor([1.0], requires_grad=True)
    return lambda x: ((x * weight).sum().backward(), weight.grad * 1)[1]


class Counter:
    calls = 0

    def count(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Counter().count, "changes .*calls"),
        (accumulating(), "the .grad of an earlier call"),
        (lambda x: (x + 1, 3), "other than tensors"),
        (jit(lambda x: Tensor.stack(*x), varying={"x": {0: "n"}}), "'n' cannot vary"),
    ],
)
def test_what_needs_python_is_refused(tmp_path, function, message):
    with pytest.raises(ExportError, match=message):
        export(function, [Tensor(normal(3))], tmp_path)
    assert not any(tmp_path.iterdir())


def test_an_edited_main_is_kept(tmp_path):
    for size in 3, 5:
        export(Tensor.exp, [Tensor(normal(size))], tmp_path)
    text = (tmp_path / "main.c").read_text()
    assert "{5}" in text
    (tmp_path / "main.c").write_text(text + "// mine")
    with pytest.warns(UserWarning, match="has been edited"):
        export(Tensor.exp, [Tensor(normal(3))], tmp_path)
    assert (tmp_path / "main.c").read_text().endswith("// mine")


@is_x86
def test_a_named_cpu(tmp_path):
    weight, x = Tensor(normal(256, 256)), normal(4, 256)
    model = exported(tmp_path / "old", lambda x: (x @ weight).half(), x, cpu="sse2")
    np.testing.assert_allclose(model(x)[0], x @ weight.numpy(), rtol=1e-3, atol=1e-3)
    export(lambda x: x @ weight, [Tensor(x)], tmp_path, name="arm", cpu="neon")
    assert (tmp_path / "arm.o").read_bytes()[18] == 183  # ELF's number for AArch64.
    with pytest.raises(ExportError, match="unknown CPU 'z80'"):
        export(Tensor.exp, [Tensor(x)], tmp_path, cpu="z80")


@is_x86
def test_a_cpu_that_lacks_a_feature_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(cpus._X86_FEATURES, "sse3", (1, 0, 2, 16))  # A reserved bit, always clear.
    old = replace(Target.cpu("sse2"), features="+sse3")
    monkeypatch.setattr(cpus, "target_named", lambda _: old)
    with pytest.raises(Refused, match="a CPU with sse3"):
        exported(tmp_path, Tensor.exp, normal(3))
