"""Random programs of views, writes, reads, realize, jit and threads, run beside NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, initialize, rule
from numpy.testing import assert_array_equal

from uopc import Tensor, jit

SIZE = 4
THREADS = ThreadPoolExecutor(3)
# Some draws alias the arguments of a function that writes.
pytestmark = pytest.mark.filterwarnings("ignore:jit. .* runs plainly")

# Every array is a 4 by 4 matrix or a part of one, so that programs share their kernels.
VIEWS = st.sampled_from(
    [
        lambda x: x.T,
        lambda x: x[::-1],
        lambda x: x[:, ::-1],
        lambda x: x.reshape(SIZE, 2, 2)[::-1].reshape(SIZE, SIZE),
        lambda x: x[None][0],
    ]
)
REGIONS = st.sampled_from([np.s_[:], np.s_[1], np.s_[3], np.s_[:, 2], np.s_[1:3], np.s_[::2, 1:]])
FUNCTIONS = st.sampled_from(
    [
        lambda a, b: a + b,
        lambda a, b: a.T - b * 3,
        lambda a, b: a.sum(0) + b,
        lambda a, b: a.cumsum(1) ^ b[0],
    ]
)


def in_place(a, b):
    a[1:] += b[:-1]
    return a - b


def swap(a, b):
    old = a + 0
    a[...] = b.T
    b[...] = old
    return old


def pure(a, b):
    return a[::-1] * 2 + b


def bump_a_copy(a, b):
    """Or a view, where the strides of `a` allow one."""
    flat = a.reshape(SIZE * SIZE)
    flat += 1
    return a + b


def bump_bits(a, b):
    bits = a.bitcast("uint64") if isinstance(a, Tensor) else a.view(np.uint64)
    bits ^= 1
    return a + b


def advance(box):
    box.older, box.newer = box.newer, box.older * box.gain + box.newer
    return box.newer + 0


JITTED = {function: jit(function) for function in (in_place, swap, pure, bump_a_copy, bump_bits)}


class Box:
    """State that a jitted function reads and rebinds."""

    def __init__(self, value):
        self.older, self.newer, self.gain = value, value, 1


class Pair:
    def __init__(self, tensor, array):
        self.tensor, self.array = tensor, array


class Programs(RuleBasedStateMachine):
    pairs = Bundle("pairs")

    def __init__(self):
        super().__init__()
        self.live = []
        self.advance = jit(advance)
        self.boxes = (
            Box(Tensor.ones(SIZE, SIZE, dtype="int64")),
            Box(np.ones((SIZE, SIZE), "int64")),
        )

    def keep(self, tensor, array):
        self.live.append(Pair(tensor, array))
        return self.live[-1]

    @initialize(target=pairs)
    def start(self):
        return self.stored(0)

    @rule(target=pairs, seed=st.integers(0, 3))
    def stored(self, seed):
        array = np.random.default_rng(seed).integers(-9, 9, (SIZE, SIZE))
        return self.keep(Tensor(array), array)

    @rule(target=pairs, value=st.integers(0, 2))
    def constant(self, value):
        return self.keep(Tensor.full((SIZE, SIZE), value, "int64"), np.full((SIZE, SIZE), value))

    @rule(target=pairs, x=pairs, view=VIEWS)
    def view(self, x, view):
        return self.keep(view(x.tensor), view(x.array))

    @rule(target=pairs, x=pairs)
    def clone(self, x):
        return self.keep(x.tensor.clone(), x.array.copy())

    @rule(target=pairs, x=pairs)
    def contiguous(self, x):
        return self.keep(x.tensor.contiguous(), np.ascontiguousarray(x.array))

    @rule(target=pairs, a=pairs, b=pairs, function=FUNCTIONS)
    def compute(self, a, b, function):
        return self.keep(function(a.tensor, b.tensor), function(a.array, b.array).copy())

    @rule(x=pairs, source=pairs, region=REGIONS)
    def write(self, x, source, region):
        x.tensor[region] = source.tensor[region]
        x.array[region] = source.array[region]

    @rule(x=pairs, region=REGIONS, amount=st.integers(1, 3))
    def increase(self, x, region, amount):
        x.tensor[region] += amount
        x.array[region] += amount

    @rule(x=pairs, source=pairs)
    def write_by_data(self, x, source):
        x.tensor[source.tensor[0] % SIZE] = source.tensor
        x.array[source.array[0] % SIZE] = source.array.copy()

    @rule(x=pairs, source=pairs)
    def write_by_mask(self, x, source):
        x.tensor[source.tensor > 2] = 1
        x.array[source.array > 2] = 1

    @rule(target=pairs, a=pairs, b=pairs, function=st.sampled_from(list(JITTED)))
    def call_jitted(self, a, b, function):
        return self.keep(JITTED[function](a.tensor, b.tensor), function(a.array, b.array).copy())

    @rule(gain=st.integers(0, 2))
    def set_a_number(self, gain):
        for box in self.boxes:
            box.gain = gain

    @rule(x=pairs)
    def set_a_tensor(self, x):
        self.boxes[0].older, self.boxes[1].older = x.tensor, x.array

    @rule(target=pairs)
    def call_jitted_on_an_object(self):
        return self.keep(self.advance(self.boxes[0]), advance(self.boxes[1]).copy())

    @rule(x=pairs, function=FUNCTIONS)
    def compute_the_same_in_threads(self, x, function):
        def work(amount):
            y = function(x.tensor, x.tensor)
            (y * 2).sum().item()
            y += amount
            return y.numpy()

        for amount, got in enumerate(THREADS.map(work, range(6))):
            assert_array_equal(got, function(x.array, x.array) + amount)

    @rule(a=pairs, b=pairs)
    def realize(self, a, b):
        a.tensor.realize(b.tensor)

    @rule(x=pairs)
    def read(self, x):
        assert_array_equal(x.tensor.numpy(), x.array)

    @rule(x=consumes(pairs))
    def forget(self, x):
        self.live.remove(x)
        x.tensor = None

    def teardown(self):
        for x in self.live:
            self.read(x)


TestPrograms = Programs.TestCase
TestPrograms.settings = settings(
    max_examples=200,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
