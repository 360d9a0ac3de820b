"""Data in and out, and the protocols of Python and NumPy."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from uopc import Device, Tensor, dtypes, jit

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (True, "bool"),
        (3, "int32"),
        (0.5, "float32"),
        ([], "float32"),
        ([[True, 2], [3, 4]], "int32"),
        ([1, 2.5], "float32"),
        ([2**40, -1], "int64"),
        ([1, 2**64 - 1], "uint64"),
        ([[], []], "float32"),
    ],
)
def test_python_values(data, dtype):
    assert (Tensor(data).dtype.name, Tensor(data).tolist()) == (dtype, data)


def test_a_requested_type_is_reached_without_a_detour():
    assert Tensor([0.1], dtype=dtypes.double).item() == Tensor(0.1, dtype="double").item() == 0.1
    assert Tensor([2**70], dtype=dtypes.double).item() == 2.0**70
    assert Tensor([-1, 300], dtype=dtypes.uint8).tolist() == [255, 44]
    assert Tensor(Tensor([1.5]), dtype=int).tolist() == [1]


def test_bytes():
    assert Tensor(b"ab").tolist() == [97, 98]
    assert Tensor(b"\x80\x3f", dtype=dtypes.bfloat16).tolist() == [1]


ARRAYS = {
    "transposed": GRID.T,
    "reversed": GRID[::-1, ::2],
    "broadcast": np.broadcast_to(GRID[0], (3, 6)),
    "big-endian": GRID.astype(">f8"),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1),
    "0-d": np.array(3, np.int16),
    "empty": np.zeros((2, 0), np.uint32),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_any_array_comes_in(name):
    assert_array_equal((Tensor(ARRAYS[name]) + 1).numpy(), ARRAYS[name] + 1, strict=True)


def test_a_list_of_arrays_keeps_their_type():
    assert_array_equal(Tensor([np.ones(2), np.zeros(2)]).numpy(), [[1.0, 1], [0, 0]], strict=True)


def test_arrays_share_nothing_with_tensors():
    source = np.ones(64, np.float32)
    x = Tensor(source)
    total, read = x.sum(), x.numpy()
    source[:] = 0
    read += 1
    x.assign(x * 5).realize()
    assert (total.item(), read[0], x[0].item()) == (64, 2, 5)


def test_description():
    x = Tensor(GRID).half()
    assert (x.shape, x.size(), x.size(-1), x.ndim, x.numel()) == ((4, 6), (4, 6), 6, 2, 24)
    assert (x.element_size(), x.nbytes(), x.is_floating_point()) == (2, 48, True)
    assert (x.device, x.to_(Device.DEFAULT.lower()) is x) == (Device.DEFAULT, True)
    assert (x.uop.shape, len(x.kernels())) == ((4, 6), 1)
    assert Tensor([[1, 2]]).data().tolist() == [[1, 2]]


def test_is_param():
    assert Tensor([1.0]).is_param
    assert not Tensor([1.0]).is_param_(False).clone().is_param
    assert not Tensor([1.0], requires_grad=False).is_param
    assert Tensor([1.0], requires_grad=False).is_param_().requires_grad is None


def test_training_mode():
    assert Tensor.training is False
    assert Tensor.train()(lambda: Tensor.training)()
    with Tensor.train(False):
        Tensor.training = True
        assert Tensor([1]).training
    assert Tensor.training is False


def test_python_protocols():
    x = Tensor([[2.5]])
    assert (float(x), int(x), bool(x), bool(x * 0), f"{x:.2f}") == (2.5, 2, True, False, "2.50")
    assert (f"{Tensor(3)}", "abc"[Tensor(1)], len(Tensor(GRID))) == ("3", "b", 4)
    assert [row.tolist() for row in Tensor(GRID)] == GRID.tolist()
    assert (2.5 in x, 3 in x) == (True, False)
    assert len({x, x, x.clone()}) == 2
    assert x not in (None, "text")


def test_repr():
    assert repr(Tensor([[1, 2], [3, 4]])) == "Tensor([[1, 2],\n        [3, 4]], dtype=int32)"
    assert str(Tensor([0.5], requires_grad=True)).endswith("dtype=float32, requires_grad=True)")
    seen = []
    jit(lambda x: seen.append(repr(x)) or x + 1)(Tensor([1, 2]))
    assert seen[0] == "Tensor(shape=(2,), dtype=int32)"


@pytest.mark.parametrize("left", [GRID, np.float32(2), np.int64(2)], ids=["array", "float", "int"])
def test_numpy_operands_on_the_left_defer(left):
    x = Tensor(GRID)
    for result, expected in (left - x, left - GRID), (left < x, left < GRID):
        assert isinstance(result, Tensor)
        assert_array_equal(result, expected)


def test_numpy_reads_tensors():
    assert_array_equal(np.asarray(Tensor(GRID).T, np.float64), GRID.T.astype(float), strict=True)
    assert_array_equal(np.from_dlpack(Tensor(GRID)[1]), GRID[1], strict=True)
    with pytest.raises(ValueError, match="copied"):
        np.asarray(Tensor(GRID), copy=False)


class Foreign:
    def __init__(self, source):
        self.__dlpack__ = source.__dlpack__


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_every_type_survives_dlpack_and_pickle(dtype):
    x = Tensor(GRID, dtype=dtype)
    for twin in Tensor(Foreign(x)), pickle.loads(pickle.dumps(x)):
        assert (twin.dtype, twin.tolist()) == (dtype, x.tolist())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent_and_keep_their_marks(duplicate):
    x = Tensor([1.0, 2], requires_grad=True).is_param_(False)
    x.sum().backward()
    twin, again, doubled = duplicate([x, x, x * 2])
    x.assign(0).realize()
    x.grad.assign(0)
    assert twin is again
    assert (twin.tolist(), twin.grad.tolist(), doubled.tolist()) == ([1, 2], [1, 1], [2, 4])
    assert (twin.requires_grad, twin.is_param) == (True, False)


def test_deepcopy_keeps_views_with_their_base():
    x = Tensor(GRID)
    base, view = copy.deepcopy([x, x.T[0]])
    base += 1
    assert_array_equal(view, GRID[:, 0] + 1)
    assert_array_equal(x, GRID)


def test_every_public_method_is_documented():
    public = [name for name in dir(Tensor) if not name.startswith("_")]
    assert [name for name in public if not inspect.getattr_static(Tensor, name).__doc__] == []
