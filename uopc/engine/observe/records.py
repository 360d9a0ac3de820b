"""What a profile and an explanation know, as plain data. Times are in seconds."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Line(NamedTuple):
    """A line of the user's code, and its part in one kernel."""

    file: str
    line: int  # 0 where `file` is a label, such as the name of a node in a stored graph.
    ops: tuple[str, ...]  # As the user wrote them. "matmul.grad" is the gradient of a matmul.
    share: float  # Of the kernel's work, as estimated.
    text: str = ""  # The code on that line, if it can be read.

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file or "an unknown line"


@dataclass(frozen=True)
class KernelRecord:
    """A kernel at one call site. Other lines that run the same machine code get another record."""

    name: str
    device: str
    ops: tuple[str, ...]  # In the order in which they are computed.
    lines: tuple[Line, ...]  # The one with the most work first. Never empty.
    flops: int  # Of one call. In a profile the mean, if sizes varied.
    bytes: int  # Of one call.
    opts: str
    opts_from: str  # "heuristic", "database", "pinned", "search" or "NOOPT".
    nest: str
    boundary: str  # Why its result goes to memory, and is not computed where it is used.


@dataclass(frozen=True)
class TimedKernel(KernelRecord):
    """A row of a profile."""

    source: str  # LLVM IR or CUDA C.
    calls: int
    seconds: float  # Of all the calls.
    compile_seconds: float  # Spent within the profile, and counted in one record of each name.
    roof_share: float | None  # Of the nearer limit. None if the device's roofline is unknown.


class TimedLine(NamedTuple):
    """Each kernel's time is divided among its lines by their work."""

    file: str
    line: int
    text: str
    ops: tuple[str, ...]
    seconds: float
    kernels: tuple[int, ...]  # Indices into `kernels`, the costliest for this line first.

    @property
    def place(self) -> str:
        return Line(self.file, self.line, (), 0).place


class Launch(NamedTuple):
    kernel: int  # An index into `kernels`.
    start: float  # From the start of the profile.
    seconds: float


class Span(NamedTuple):
    """Time that the compiler took."""

    kind: str  # "plan", which includes the "search" and "compile" of its kernels.
    name: str
    start: float
    seconds: float


class Edge(NamedTuple):
    """One step of a plan reads what an earlier one wrote."""

    producer: int
    consumer: int
    bytes: int


class PlanRecord(NamedTuple):
    """The kernels that one `realize` or one jitted call runs."""

    kernels: tuple[int, ...]  # For each step, in order, an index into `kernels`.
    edges: tuple[Edge, ...]  # Between indices into the tuple above.
    seconds: tuple[float, ...]  # For each step, over all the runs.
    runs: int


class PeakBuffer(NamedTuple):
    """Values of one type and one line, among those that make up the peak of memory."""

    file: str
    line: int
    op: str
    type: str  # Such as "float32[8, 1024]".
    values: int
    bytes: int  # Of all of them.


class RoofRecord(NamedTuple):
    flops: float  # Operations a second.
    bandwidth: float  # Bytes a second, from main memory.


@dataclass(frozen=True)
class ProfileData:
    kernels: tuple[TimedKernel, ...] = ()  # The slowest first.
    lines: tuple[TimedLine, ...] = ()  # Likewise.
    launches: tuple[Launch, ...] = ()
    plans: tuple[PlanRecord, ...] = ()  # The slowest first.
    spans: tuple[Span, ...] = ()
    seconds: float = 0  # Of the whole block.
    compile_seconds: float = 0  # Of planning, search and compilation.
    peak_bytes: int = 0  # The most that tensors and temporaries held while a plan ran.
    roofs: dict[str, RoofRecord] = field(default_factory=dict)  # By device, where it is known.
    # What the plan at the peak held at its fullest, the largest first. The rest of `peak_bytes` is
    # tensors that existed already, and gaps between temporaries.
    peak_buffers: tuple[PeakBuffer, ...] = ()


@dataclass(frozen=True)
class ExplanationData:
    kernels: tuple[KernelRecord, ...] = ()  # In the order in which they would run.
    edges: tuple[Edge, ...] = ()  # Between indices into `kernels`.
