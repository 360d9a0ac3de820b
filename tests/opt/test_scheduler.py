import pytest

from uopc import Tensor, Variable, dtypes, tuning
from uopc.opt import (
    AxisMissing,
    AxisOutOfBounds,
    AxisType,
    BadAmount,
    Opt,
    OptOps,
    OverLimit,
    Scheduler,
    Target,
    WrongAxisType,
)
from uopc.opt.scheduler import _HANDLERS

GPU = Target.cuda("sm_90")
empty = Tensor.empty


def schedule(tensor, *opts, target=None):
    s = Scheduler(tensor.kernels(target)[-1], target)
    s.convert_loop_to_global()
    for opt in opts:
        s.apply_opt(opt)
    return s


@pytest.mark.parametrize(
    ("opts", "shape"),
    [
        ([], "g1024R32"),
        ([Opt.upcast(0, 4), Opt.local(0, 16)], "g16l16R32u4"),
        ([Opt.local(0, 8), Opt.local(0, 2), Opt.upcast(1, 4)], "g64l2l2R32u4"),
        ([Opt.unroll(0, 2), Opt.upcast(0, 4), Opt.group(0, 4)], "g256G4R4u4r2"),
        ([Opt.grouptop(0, 8), Opt.local(0, 4)], "g256l4G8R4"),
        ([Opt.unroll(0, 0)], "g1024r32"),
        ([Opt.upcast(0, 3)], "g342R32u3"),
        ([Opt.padto(1, 48)], "g1024R48"),
    ],
)
def test_new_axes_take_their_place_by_type(opts, shape):
    s = schedule(empty(1024, 32).sum(1), *opts, target=GPU)
    assert s.colored_shape() == shape
    assert s.get_optimized_ast().info == (f"r_{shape}", tuple(opts), False)


def test_queries():
    s = schedule(
        empty(1024, 32).sum(1), Opt.upcast(0, 4), Opt.unroll(0, 2), Opt.group(0, 4), target=GPU
    )
    assert (s.full_shape, s.output_shape) == ([256, 4, 4, 4, 2], [256, 4])
    assert (s.shape_len, s.maxarg, s.upcasted, s.upcast_size, s.group_for_reduces) == (
        5,
        4,
        True,
        8,
        1,
    )
    assert (s.upcastable_dims, s.unrollable_dims) == ([0], [1, 2])
    assert [s.real_axis(op, 0) for op in (OptOps.UNROLL, OptOps.GROUP, OptOps.TC)] == [1, 2, -1]
    assert (s.kernel_type, len(s.reduceops), len(s.bufs)) == ("r", 1, 2)


@pytest.mark.parametrize(
    ("opt", "target", "error"),
    [
        (Opt(OptOps.UPCAST), GPU, AxisMissing),
        (Opt.upcast(9, 4), GPU, AxisOutOfBounds),
        (Opt.upcast(-1, 4), GPU, AxisOutOfBounds),
        (Opt.upcast(1, 4), GPU, WrongAxisType),
        (Opt(OptOps.UPCAST, 0), GPU, BadAmount),
        (Opt.upcast(0, -2), GPU, BadAmount),
        (Opt.local(0, 2048), GPU, OverLimit),
        (Opt.upcast(0, 0), None, OverLimit),
        (Opt.local(0, 4), None, OverLimit),
        (Opt.thread(1, 2), None, WrongAxisType),
        (Opt.merge(0), None, WrongAxisType),
        (Opt.stage(0, 0), None, AxisOutOfBounds),
    ],
)
def test_a_refused_opt_says_why_and_changes_nothing(opt, target, error):
    s = schedule(empty(4096, 32).sum(1), target=target)
    before = s.nest()
    with pytest.raises(error, match=opt.op.name):
        s.apply_opt(opt)
    assert (s.nest(), s.applied_opts) == (before, [])


def test_every_opt_has_a_handler():
    assert set(_HANDLERS) == set(OptOps)


def test_nolocals_and_copies():
    s = schedule(empty(64, 32).sum(1), target=GPU)
    other = s.copy()
    s.apply_opt(Opt.nolocals())
    with pytest.raises(OverLimit):
        s.apply_opt(Opt.local(0, 4))
    other.apply_opt(Opt.local(0, 4))
    assert (str(s), s.dont_use_locals, str(other)) == ("r_g64R32", True, "r_g16l4R32")


def test_shift_to_splits_exactly():
    s = schedule(empty(12) + 1)
    with pytest.raises(BadAmount):
        s.shift_to(s.rngs[0], 5, AxisType.UPCAST)
    shrunk, new = s.shift_to(s.rngs[0], 3, AxisType.UPCAST, top=True)
    assert s.rngs == [shrunk, new]
    assert "buf0[4*u1 + L0]" in s.nest()


def test_a_symbolic_axis():
    s = schedule(empty(100, 8)[: Variable("n", 1, 100).bind(7)].sum(1))
    assert (str(s), s.full_shape) == ("r_L?R8", [-1, 8])
    with pytest.raises(BadAmount, match="symbolic"):
        s.shift_to(s.rngs[0], 4, AxisType.UPCAST)
    s.apply_opt(Opt.upcast(0, 4))
    assert str(s) == "r_L?R8u4"


def test_an_outer_axis_runs_in_order():
    s = schedule(empty(9, 8).scatter(0, empty(5, 8, dtype=dtypes.int32), empty(5, 8)))
    assert str(s) == "E_O5L8"
    s.convert_outer_to_loop()
    assert str(s) == "E_L5L8"
    with pytest.raises(WrongAxisType, match="depends on the one before"):
        s.apply_opt(Opt.upcast(0, 4))


def test_a_tail_and_a_packed_operand_in_the_nest():
    s = schedule(empty(5, 3) @ empty(3, 10), Opt.upcast(1, 4), Opt.swap(0, 1), Opt.stage(1, 2))
    assert s.nest().splitlines() == [
        "for L1 < 3:",
        "  for L4 < 3:",
        "    unroll u5 < 4:",
        "      skip unless 4*L1 + u5 - 10 < 0",
        "      tmp0[4*L4 + u5] = buf2[10*L4 + 4*L1 + u5]",
        "  for L0 < 5:",
        "    for R2 < 3:",
        "      acc1 add= buf1[3*L0 + R2] * tmp0[4*R2 + u3]",
        "    unroll u3 < 4:",
        "      skip unless 4*L1 + u3 - 10 < 0",
        "      buf0[10*L0 + 4*L1 + u3] = acc1",
    ]


def test_vectors_stay_vectors():
    source = tuning.source(schedule(empty(1000).exp().log().tanh(), Opt.upcast(0, 16)))
    assert "<16 x float>" in source
    assert not any(word in source for word in ("extractelement", "llvm.exp", "llvm.log", "tanhf"))


def test_a_gpu_schedule_is_rendered_as_cuda_c():
    assert "__global__" in tuning.source(schedule(empty(8) + 1, target=GPU))
