"""Tensors on CUDA: moving them, state, jit, bad indices, threads and other libraries."""

import copy
import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from uopc import Context, Device, GlobalCounters, Tensor, Variable, dtypes, jit, nn
from uopc.engine import plan_cache
from uopc.errors import DeviceError, DTypeError, JitError
from uopc.runtime.cuda import launch, memory, nvrtc
from uopc.runtime.cuda.driver import gpu
from uopc.runtime.steps import Argument, EntryPoint, StopIfSet

VALUES = np.arange(6, dtype=np.float32)


def on_gpu(values=VALUES, **options):
    return Tensor(values, "CUDA", **options)


@pytest.fixture
def devices_run(monkeypatch):
    """The device of each plan that is asked for."""
    devices, plan_for = [], plan_cache.plan_for
    monkeypatch.setattr(plan_cache, "plan_for", lambda *a: devices.append(a[1]) or plan_for(*a))
    return devices


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.uint8, dtypes.bfloat16, dtypes.int64])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_round_trip_keeps_the_values_and_runs_no_kernel(dtype, shape):
    x = Tensor(np.arange(np.prod(shape, dtype=int)).reshape(shape) + 1, dtype=dtype)
    GlobalCounters.reset()
    there = x.to("cuda:0")
    back = there.to("CPU")
    assert (there.device, back.device, there.to("CUDA") is there) == ("CUDA", "CPU", True)
    assert back.tolist() == there.tolist() == x.tolist()
    assert GlobalCounters.kernel_count == 0


def test_each_part_of_a_graph_runs_on_its_own_device(devices_run):
    result = ((Tensor(VALUES) + 2).to("CUDA") * 3).to("CPU") - 4
    assert devices_run == []
    assert result.tolist() == ((VALUES + 2) * 3 - 4).tolist()
    assert devices_run == ["CPU", "CUDA", "CPU"]


def test_a_copy_keeps_the_version_that_it_saw():
    x = on_gpu()
    now, later, tripled = x.to("CPU"), (x * 3).to("CPU"), x * 3
    x.assign(x * 3).realize()
    x.assign(x * 3).realize()
    assert now.tolist() == VALUES.tolist()
    assert later.tolist() == tripled.tolist() == (VALUES * 3).tolist()
    assert x.tolist() == (VALUES * 9).tolist()


def test_gradients_cross_devices_both_ways():
    x, scale = Tensor(VALUES, requires_grad=True), Tensor(2.0, requires_grad=True)
    w = on_gpu(requires_grad=True)
    ((x * 3).to("CUDA") * w * scale).to("CPU").sum().backward()
    assert (x.grad.device, w.grad.device, scale.grad.device) == ("CPU", "CUDA", "CPU")
    assert x.grad.tolist() == w.grad.tolist() == (VALUES * 6).tolist()
    assert scale.grad.item() == (3 * VALUES**2).sum()


def test_mixing_devices_is_an_error_that_names_the_line():
    x, y = Tensor(VALUES), on_gpu()
    for mix in (lambda: x + y, lambda: y @ x, lambda: x.cat(y), lambda: (y > 0).where(x, 0)):
        with pytest.raises(DeviceError, match=r"test_devices.py:\d+ has tensors on both CPU and"):
            mix()
    with pytest.raises(DeviceError, match="grad: expected a tensor on CPU"):
        x.grad = y
    with pytest.raises(DeviceError, match="every parameter on CPU"):
        nn.optim.SGD([x, y])


def test_writes_and_indices_may_come_from_the_other_device():
    x = on_gpu()
    x[:2] = Tensor([7, 8])
    assert (x[Tensor([1, 5])].tolist(), x.device) == ([8, 5], "CUDA")
    assert Tensor.zeros(6).assign(x).tolist() == [7, 8, 2, 3, 4, 5]


def test_to_in_place_takes_views_and_the_gradient_along():
    x = Tensor(VALUES, requires_grad=True)
    view, earlier = x[:2], (x * 3).sum()
    (x * 3).sum().backward()
    assert x.to_("CUDA") is x
    earlier.backward()
    assert (view.device, x.grad.device, earlier.device) == ("CUDA", "CUDA", "CPU")
    assert (view.tolist(), x.grad.tolist()) == ([0, 1], [6] * 6)
    with pytest.raises(JitError, match="cannot move"):
        jit(lambda x: x.to_("CPU"))(x)


def test_copies_stay_on_the_device():
    x = on_gpu()
    copies = [Tensor(x), x.clone(), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    assert {each.device for each in (*copies, x.zeros_like(), x.rand_like())} == {"CUDA"}
    assert copies[-1].tolist() == VALUES.tolist()
    assert repr(x).endswith("device='CUDA')")


def test_both_devices_share_one_stream_of_random_numbers():
    def draws(*devices):
        Tensor.manual_seed(3)
        step = jit(lambda device: Tensor.rand(5, device=device))
        return [draw(d).tolist() for d in devices for draw in (step, step.__wrapped__)]

    assert draws("CUDA", "CPU", "CUDA", "CUDA") == draws(*["CPU"] * 4)


def test_jit_traces_once_for_each_device_and_compiles_nothing_for_a_new_scalar():
    traces = []
    triple = jit(lambda x: traces.append(x.device) or x * 3)
    for device in ("CUDA", "CPU") * 2:
        result = triple(Tensor(VALUES, device))
        assert (result.device, result.tolist()) == (device, (VALUES * 3).tolist())
    assert traces == ["CUDA", "CPU"]
    GlobalCounters.reset()
    assert (on_gpu() * -2.5).tolist() == (VALUES * -2.5).tolist()
    assert GlobalCounters.compile_count == 0


def test_a_jitted_function_may_use_both_devices():
    weight, total = on_gpu(requires_grad=True), Tensor.zeros(6).realize()

    @jit
    def step(x):
        y = (x + np.ones(6, np.float32)).to("CUDA") * weight
        total.assign(total + y.detach().to("CPU"))
        return y.to("CPU")

    for _ in range(3):
        result = step(x := Tensor(VALUES, requires_grad=True))
    result.sum().backward()
    assert (result.device, total.device, x.grad.device) == ("CPU", "CPU", "CPU")
    assert total.tolist() == (3 * (VALUES + 1) * VALUES).tolist()
    assert (x.grad.tolist(), weight.grad.tolist()) == (VALUES.tolist(), (VALUES + 1).tolist())


def test_jit_takes_views_at_any_offset_and_sizes_that_vary():
    values = np.arange(512, dtype=np.float32)
    x, triple = on_gpu(values), jit(lambda x: x * 3)
    for start in 0, 1, 64, 67:
        assert triple(x[start : start + 256]).tolist() == (values[start:][:256] * 3).tolist()
    total, size = jit(lambda x, n: x[:n].sum()), Variable("n", 1, 512)
    assert [total(x, size.bind(n)).item() for n in (3, 100)] == [3, 4950]


@pytest.mark.parametrize("wrap", [jit, lambda function: function], ids=["jit", "plain"])
def test_a_bad_index_raises_and_no_state_is_written(wrap):
    table, total = on_gpu(), on_gpu([0.0, 0.0])

    @wrap
    def add(index):
        total.assign(total + table[index]).realize()

    add(on_gpu([1, 2]))
    with pytest.raises(IndexError, match=r"out of range .*test_devices.py"):
        add(on_gpu([1, 6]))
    assert total.tolist() == [1, 2]
    add(on_gpu([1, 2]))
    assert total.tolist() == [2, 4]


def test_a_bad_index_on_one_device_undoes_the_write_on_the_other():
    total = on_gpu([0.0, 0.0])
    total.assign(Tensor(VALUES)[Tensor([1, 6])])
    with pytest.raises(IndexError, match="out of range"):
        Device["CUDA"].synchronize()
    assert total.tolist() == [0, 0]


def test_an_interrupt_waits_until_a_replay_has_written_all_of_its_state(monkeypatch):
    first, second = on_gpu(), on_gpu([1.0])
    step = jit(lambda: (first.assign(first * 3), second.assign(second * 3)))
    step()
    run = launch.CudaLaunchList._queue
    with monkeypatch.context() as patch:
        patch.setattr(
            launch.CudaLaunchList,
            "_queue",
            lambda *a: signal.raise_signal(signal.SIGINT) or run(*a),
        )
        with pytest.raises(KeyboardInterrupt):
            step()
    assert (first.tolist(), second.item()) == ((VALUES * 9).tolist(), 9)


def test_any_thread_may_compute_and_free():
    def work(number):
        return (on_gpu(VALUES + number) * 3).realize()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(12)))
        pool.submit(memory.release_idle).result()
    assert [x.tolist() for x in results] == [((VALUES + n) * 3).tolist() for n in range(12)]


def test_memory_is_counted_and_reused():
    before = GlobalCounters.mem_used
    x = Tensor.empty(70001, device="CUDA")
    address = x.__cuda_array_interface__["data"][0]
    assert GlobalCounters.mem_used - before == 4 * 70001
    del x
    assert Tensor.empty(70000, device="CUDA").__cuda_array_interface__["data"][0] == address


def test_exhausted_memory_says_what_to_do_and_is_not_fatal():
    with pytest.raises(MemoryError, match=r"cannot allocate .* are free.* smaller batch"):
        Tensor.empty(1 << 42, device="CUDA")
    assert on_gpu().tolist() == VALUES.tolist()


def test_debug_times_each_kernel(capsys):
    with Context(DEBUG=2):
        assert on_gpu()[on_gpu([1, 2])].tolist() == [1, 2]
    times = re.findall(r"(\S+) us +\S+ GFLOP/s", capsys.readouterr().err)
    assert len(times) >= 2
    assert min(map(float, times)) > 0


RELAY = """
extern "C" __global__ void relay(long long* out, long long word, long long* scratch) {
  extern __shared__ __align__(16) unsigned char shared[];
  long long* last = (long long*)shared + 8191;
  if (threadIdx.x == 1) *last = *scratch = word;
  __syncthreads();
  if (threadIdx.x == 0) *out = *last + *scratch;
}
"""


def test_a_launch_with_scratch_much_shared_memory_and_more_flags_than_fit_at_once(monkeypatch):
    monkeypatch.setattr(launch, "_FLAGS", 2)
    entry = EntryPoint("relay", (1,), (2,), shared_bytes=64 << 10, scratch_bytes=8)
    function = launch.Function(nvrtc.compile_cubin(RELAY, gpu().arch), entry)
    steps = [StopIfSet(Argument(2, place)) for place in range(5)]
    steps.append(launch.CudaLaunch(function, (Argument(0, 0), Argument(1, 0))))
    for bad in -1, 0, 3, 4:
        out, flags = on_gpu(np.int64([0])), on_gpu(np.arange(5) == bad)
        table = [out._storage.memory.address, -(1 << 61), flags._storage.memory.address]
        assert launch.CudaLaunchList(steps, first_write=5).run(table) == bad
        assert out.item() == (-(1 << 62) if bad < 0 else 0)


class Foreign:
    """Another library's array."""

    def __init__(self, tensor, **changes):
        self.owner, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__
        self.__cuda_array_interface__.update(changes)


def test_the_array_interface_shares_memory_from_that_line_on():
    x = on_gpu()
    earlier, described = x * 3, x[2:].__cuda_array_interface__
    address, read_only = described.pop("data")
    assert described == {
        "version": 3, "shape": (4,), "typestr": "<f4", "strides": None, "stream": None
    }  # fmt: skip
    assert not read_only
    memory.write(address, np.float32([9, 9]))
    assert (x.tolist(), earlier.tolist()) == ([0, 1, 9, 9, 4, 5], (VALUES * 3).tolist())
    assert not hasattr(Tensor(VALUES), "__cuda_array_interface__")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1],
        lambda x: x[::-1],
        lambda x: x[:0],
        lambda x: x[1, 1],
    ],
)
def test_the_array_interface_both_ways(view):
    values = VALUES.reshape(2, 3)
    copied = Tensor(Foreign(view(source := on_gpu(values))))
    source.assign(source * 3).realize()
    assert (copied.device, copied.tolist()) == ("CUDA", view(values).tolist())


def test_foreign_arrays_of_other_kinds():
    last = on_gpu()[5:]
    assert Tensor(Foreign(last, shape=(3,), strides=(-8,)), "CPU").tolist() == [5, 3, 1]
    assert Tensor(Foreign(on_gpu(dtype=dtypes.bfloat16))).dtype is dtypes.bfloat16
    with pytest.raises(DTypeError, match="complex64"):
        Tensor(Foreign(last, typestr="<c8"))


def test_pytorch_shares_the_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with a GPU")
    theirs = torch.arange(6.0, device="cuda").reshape(2, 3).T + 1
    ours = Tensor(theirs) * 3
    assert torch.equal(torch.as_tensor(ours, device="cuda"), theirs * 3)
