"""What a run finds, and how its figures are spelled."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from uopc.runtime.cpu.roofline import Roofline


@dataclass(frozen=True)
class Result:
    name: str
    seconds: dict[str, float]  # By library: uopc, and the peers that have the workload.
    operations: int
    bytes_moved: int

    @property
    def speed(self) -> float | None:
        """The fastest peer's time over uopc's."""
        peers = [seconds for library, seconds in self.seconds.items() if library != "uopc"]
        return min(peers) / self.seconds["uopc"] if peers else None

    def cells(self, libraries: Sequence[str], roof: Roofline | None) -> list[str]:
        rates = self.operations / self.seconds["uopc"], self.bytes_moved / self.seconds["uopc"]
        return [
            self.name,
            *(_milliseconds(self.seconds.get(library)) for library in libraries),
            "-" if self.speed is None else f"{self.speed:.2f}",
            f"{roof.share(*rates):.0%} {roof.limit(*rates)}" if roof else "-",
        ]


def headings(libraries: Sequence[str]) -> list[str]:
    return ["Workload (ms)", *libraries, "Speed", "Roof"]


def speeds(results: Sequence[Result]) -> dict[str, float]:
    return {result.name: result.speed for result in results if result.speed is not None}


def summary(results: Sequence[Result]) -> str:
    if not (by_name := speeds(results)):
        return "No workload was timed beside a peer."
    worst = min(by_name, key=by_name.__getitem__)
    return (
        f"Speed over {len(by_name)} workloads: geometric mean "
        f"{statistics.geometric_mean(by_name.values()):.2f}, worst {by_name[worst]:.2f} ({worst})."
    )


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f}"
