"""The stand-in driver runs the real pycuda, and refuses what a real driver would."""

import json
import subprocess
import sys
from textwrap import dedent, indent

import pytest

from tools import cuda_driver as driver

PRELUDE = '''
import contextlib, ctypes, json, os, threading, traceback
import numpy as np
import pycuda.driver as cuda
from uopc.runtime.cuda import nvrtc

SOURCE = """extern "C" __global__ void __launch_bounds__(64) twice(float *x, long long n) {
  if (threadIdx.x < n) x[threadIdx.x] *= 2;
}"""
cuda.init()
library, ones = ctypes.CDLL("libcuda.so.1"), np.ones(32, np.float32)
cubin = nvrtc.compile_cubin(SOURCE, "sm_80")

@contextlib.contextmanager
def fails(text):
    try:
        yield
    except cuda.Error as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error says {text}")

def launch(x, n=32, grid=(1, 1), block=(64, 1, 1), stream=None, **options):
    twice.prepared_async_call(grid, block, stream, x, n, **options)

def read(x):
    return cuda.from_device(x, 32, np.float32).tolist()
'''

# Each runs in a context of its own, with the kernel `twice` and 32 ones at `x`.
CASES = {
    "a launch and copies": """
        launch(x, 30)
        cuda.memcpy_dtod(y := cuda.mem_alloc(128), x, 128)
        cuda.memset_d32(y, 0, 2)
        twice(y, np.int64(3), block=(3, 1, 1))
        assert read(y) == [0, 0, 4] + [2] * 27 + [1, 1]
    """,
    "attributes": """
        device, names = cuda.Device(0), cuda.device_attribute
        assert device.compute_capability() == (8, 0) and device.total_memory() == 1 << 20
        assert device.get_attribute(names.MAX_SHARED_MEMORY_PER_BLOCK) == 49152
        assert device.get_attribute(names.WARP_SIZE) == 32
        assert twice.max_threads_per_block == 64 and 0 < twice.num_regs < 32
    """,
    "exhausted memory": """
        free = cuda.mem_get_info()[0]
        everything = cuda.mem_alloc(free)
        with fails("out of memory"): cuda.mem_alloc(1)
        everything.free()
        assert cuda.mem_get_info()[0] == free and int(cuda.mem_alloc(1)) % 256 == 0
    """,
    "bad copies": """
        with fails("where 124 are allocated"): cuda.memcpy_htod(int(x) + 4, ones)
        with fails("not allocated"): cuda.memcpy_htod(ones.ctypes.data, ones)
        with fails("invalid argument"): cuda.mem_alloc(0)
        address = int(x); x.free()
        with fails("not allocated"): read(address)
    """,
    "device pointers are not mapped": """
        with contextlib.suppress(OSError):
            os.write(os.pipe()[1], (ctypes.c_char * 4).from_address(int(x)))
            raise AssertionError("the host read device memory")
    """,
    "pinned copies wait for the stream": """
        stream, pinned = cuda.Stream(), cuda.pagelocked_zeros(32, np.float32)
        launch(x, stream=stream)
        cuda.memcpy_dtoh_async(pinned, x, stream)
        assert not pinned.any()
        stream.synchronize()
        assert (pinned == 2).all()
        cuda.memcpy_htod_async(x, pinned, stream)
        pinned[:] = 7
        assert read(x) == [7] * 32
    """,
    "pageable copies do not": """
        cuda.memcpy_htod_async(x, values := ones * 5, stream := cuda.Stream())
        values[:] = 0
        cuda.memcpy_dtoh_async(values, x, stream)
        assert (values == 5).all()
    """,
    "streams are ordered by events": """
        first, second, out = cuda.Stream(), cuda.Stream(), ones.copy()
        began = cuda.Event().record(first)
        launch(x, stream=first)
        ended = cuda.Event().record(first)
        cuda.memcpy_dtoh_async(out, x, second)
        assert (out == 1).all()
        with fails("not ready"): ended.time_since(began)
        second.wait_for_event(ended)
        cuda.memcpy_dtoh_async(out, x, second)
        assert (out == 2).all() and ended.time_since(began) > 0
        with fails("never recorded"): cuda.Event().time_since(began)
    """,
    "limits of a launch": """
        with fails("takes 64 threads"): launch(x, block=(65, 1, 1))
        with fails("invalid argument"): launch(x, block=(2048, 1, 1))
        with fails("the grid"): launch(x, grid=(1, 65536))
        with fails("the grid"): launch(x, grid=(0, 1))
        with fails("8 bytes for 2 parameters"): twice(x, block=(1, 1, 1))
        with fails("of 49152 allowed"): launch(x, shared_size=49153)
        most = cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        with fails("invalid argument"): twice.set_attribute(most, 164 << 10)
        twice.set_attribute(most, 163 << 10)
        launch(x, shared_size=163 << 10)
        assert read(x) == [2] * 32
    """,
    "static shared memory counts": """
        source = SOURCE.replace("if (", "__shared__ volatile char s[1000]; s[n] = 0; if (")
        other = cuda.module_from_buffer(nvrtc.compile_cubin(source, "sm_80")).get_function("twice")
        with fails("of 48152 allowed"): other(x, np.int64(1), block=(1, 1, 1), shared=48153)
    """,
    "modules": """
        with fails("not found"): cuda.module_from_buffer(cubin).get_function("thrice")
        with fails("image is invalid"): cuda.module_from_buffer(b"no cubin")
        with fails("no kernel image"): cuda.module_from_buffer(nvrtc.compile_cubin(SOURCE, "sm_90"))
    """,
    "a context is current in one thread": """
        statuses = [library.cuCtxSynchronize()]
        thread = threading.Thread(target=lambda: statuses.append(library.cuCtxSynchronize()))
        thread.start(); thread.join()
        assert statuses == [0, 201]
    """,
    "handles belong to a context": """
        other = cuda.Device(0).make_context()
        with fails("another context"): launch(x)
        other.pop()
    """,
    "a forked child has no driver": """
        if not (child := os.fork()):
            os._exit(library.cuInit(0))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    """,
    "a fault comes late and stays": """
        launch(x, 33)
        with fails("illegal memory access"): cuda.Context.synchronize()
        with fails("byte 128 of argument 0"): cuda.mem_alloc(4)
    """,
    "a kernel cannot use freed memory": """
        address = int(x); x.free()
        launch(address)
        with fails("argument 0 is not allocated"): cuda.Context.synchronize()
    """,
    "a misaligned pointer": """
        launch(int(x) + 2, 1)
        with fails("misaligned address"): read(x)
    """,
    "a race": """
        launch(x, grid=(2, 1))
        with fails("no barrier between"): read(x)
    """,
}
CASE = """
context = cuda.Device(0).make_context()
try:
    twice, x = cuda.module_from_buffer(cubin).get_function("twice"), cuda.to_device(ones)
    twice.prepare("Pq")
{body}
    print(json.dumps([{name!r}, "passed"]))
except Exception:
    print(json.dumps([{name!r}, traceback.format_exc()]))
context.pop()
"""


@pytest.fixture(scope="module")
def outcomes(stand_in):
    cases = [CASE.format(name=name, body=indent(dedent(c), "    ")) for name, c in CASES.items()]
    done = stand_in(PRELUDE + "".join(cases), memory=1 << 20)
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_through_pycuda(outcomes, name):
    assert outcomes[name] == "passed", outcomes[name]


def test_it_poses_as_an_old_driver(stand_in):
    code = """
cuda.Device(0).retain_primary_context().push()
print(cuda.get_driver_version())
with fails("too new for the driver"): cuda.module_from_buffer(cubin)
cuda.Context.pop()"""
    done = stand_in(PRELUDE + code, driver=11080)
    assert (done.returncode, done.stdout) == (0, "11080\n"), done.stderr


def test_it_poses_as_having_no_device(stand_in):
    done = stand_in("import pycuda.driver as cuda; cuda.init()", devices=0)
    assert "cuInit failed: no CUDA-capable device is detected" in done.stderr


@pytest.mark.usefixtures("stand_in")
def test_the_command_reaches_grandchildren():
    inner = (
        "import pycuda.driver as cuda; cuda.init(); exit(sum(cuda.Device(0).compute_capability()))"
    )
    outer = f"import subprocess, sys; exit(subprocess.call([sys.executable, '-c', {inner!r}]))"
    command = [sys.executable, "-m", "tools.cuda_driver", "--arch", "sm_89", "-c", outer]
    assert subprocess.run(command, cwd=driver.ROOT).returncode == 17
