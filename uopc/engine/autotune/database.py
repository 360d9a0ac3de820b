"""The results of searches: a JSON file for each kernel or plan, and target."""

from __future__ import annotations

import json
import math
import operator
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from uopc.engine.autotune import location
from uopc.engine.autotune.location import Machine as Machine
from uopc.ir.choices import Choice
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt, parse_opt
from uopc.opt.search.seeds import family_of
from uopc.settings import tuning_folder
from uopc.target import Target
from uopc.util.files import exclusively, write_atomically
from uopc.util.json_files import MALFORMED, checked, read_document
from uopc.util.warn import warn

FORMAT, VERSION = "uopc tuning entry", 2
BUNDLE_FORMAT, BUNDLE_VERSION = "uopc tuning database", 2


class TuningEntry(NamedTuple):
    name: str
    kernel: str  # The key of the unscheduled AST, or of a plan's graph, in hex.
    target: Machine
    opts: tuple[Opt, ...] | None = None  # None where nothing beat the heuristics.
    width: int = 0  # Of the beam. 0 if no search has finished.
    seconds: float | None = None
    heuristic_seconds: float | None = None
    budget: float | None = None  # The seconds that its search was given.
    family: str = ""
    pinned: bool = False
    at_the_roof: bool = False  # The heuristics reach the roofline, so a search cannot gain.
    choices: tuple[Choice, ...] = ()  # Only a plan has any, and it has no opts.

    @property
    def path(self) -> Path:
        return tuning_folder() / str(self.target) / f"{self.kernel}.json"

    def to_document(self) -> dict[str, Any]:
        opts = None if self.opts is None else [str(opt) for opt in self.opts]
        fields = self._asdict() | {"target": self.target._asdict(), "opts": opts}
        fields["choices"] = [str(choice) for choice in self.choices]
        rounded = {k: float(f"{v:.4g}") for k, v in fields.items() if isinstance(v, float)}
        return {"format": FORMAT, "version": VERSION, **fields, **rounded}


def entry_of(document: Any) -> TuningEntry:
    try:
        checked(document, FORMAT, VERSION)
        machine = Machine(*[document["target"][field] for field in Machine._fields])
        # These two name a file.
        if not re.fullmatch(r"[\w.-]{1,99} [0-9a-f]{32}", f"{machine} {document['kernel']}"):
            raise ValueError("its kernel or target is not valid")
        texts, flags = document["opts"], [document.get(k, False) for k in ("pinned", "at_the_roof")]
        if not isinstance(texts, list | None) or not all(isinstance(f, bool) for f in flags):
            raise ValueError('"opts" must be a list, and "pinned" and "at_the_roof" true or false')
        opts = None if texts is None else tuple([parse_opt(text) for text in texts])
        if not isinstance(chosen := document.get("choices", []), list):
            raise ValueError('"choices" must be a list')
        choices = tuple(map(Choice.parse, chosen))
        times = [document.get(key) for key in ("seconds", "heuristic_seconds", "budget")]
        seconds, heuristic, budget = (None if t is None else _seconds(t) for t in times)
        return TuningEntry(
            str(document["name"]), document["kernel"], machine, opts, int(document["width"]),
            seconds, heuristic, budget, str(document.get("family", "")), flags[0], flags[1],
            choices,
        )  # fmt: skip
    except MALFORMED as error:
        raise ValueError(f"it lacks {error}" if isinstance(error, KeyError) else error) from None


def _seconds(value: Any) -> float:
    if not 0 <= (seconds := float(value)) < math.inf:
        raise ValueError(f"{value!r} is not a time")
    return seconds


def blank_entry(kernel: Kernel, target: Target) -> TuningEntry:
    key, family = kernel.ast.key.hex(), family_of(kernel)
    return TuningEntry(kernel.name, key, Machine.of(target), family=family)


def path_of(kernel: Kernel, target: Target) -> Path:
    return location.folder_of(target) / f"{kernel.ast.key.hex()}.json"


def read(kernel: Kernel, target: Target, quietly: bool = False) -> TuningEntry | None:
    return _read(path_of(kernel, target), quietly)


def read_plan(key: str, target: Target) -> TuningEntry | None:
    return _read(TuningEntry("", key, Machine.of(target)).path)


def _read(path: Path, quietly: bool = False) -> TuningEntry | None:
    try:
        return entry_of(read_document(path, FORMAT, VERSION))
    except OSError:
        return None
    except ValueError as error:
        if not quietly:
            warn_of_skipping(path, error)
        return None


def warn_of_skipping(path: Path, reason: object) -> None:
    warn(f"uopc skips the tuning entry {path}: {reason}")


def files(machine: Machine | None = None) -> list[Path]:
    """Only files that are named like entries: the folder may be one of the user's own."""
    return sorted(tuning_folder().glob(f"{machine or '*-*-*'}/{'[0-9a-f]' * 32}.json"))


def entries(machine: Machine | None = None, quietly: bool = False) -> Iterator[TuningEntry]:
    return (entry for path in files(machine) if (entry := _read(path, quietly)) is not None)


def similar(kernel: Kernel, target: Target, count: int) -> list[tuple[Opt, ...]]:
    """The winning opts of the kernels of this family that are nearest in size.

    Before those come its likely predecessors, which had the same loops but were cut differently.
    """
    family, sizes, loops = family_of(kernel), _log_sizes(kernel.name), _loops_in(kernel.name)
    stored = [entry for entry in entries(Machine.of(target), quietly=True) if entry.opts]
    related = [x for x in stored if x.family == family or _loops_in(x.name) == loops]
    related.sort(key=lambda e: sum(map(abs, map(operator.sub, _log_sizes(e.name), sizes))))
    related.sort(key=lambda entry: _loops_in(entry.name) != loops)
    return [entry.opts for entry in related[:count] if entry.opts]


def _loops_in(name: str) -> tuple[float, float]:
    """The iterations of a kernel's output loops and of its reductions, however they are nested."""
    outputs, terms = (re.findall(rf"{kind}(\d{{1,18}})", name) for kind in "LR")
    return math.prod(map(int, outputs)), math.prod(map(int, terms))


def _log_sizes(name: str) -> list[float]:
    return [math.log(1 + int(digits)) for digits in re.findall(r"\d{1,18}", name)]


def store(new: TuningEntry, replaces: Callable[[TuningEntry], bool] = lambda _: True) -> bool:
    """Writes an entry, unless there is an old one for which `replaces` is false."""
    with exclusively(new.path.parent):
        old = _read(new.path, quietly=True)
        if old is not None and not replaces(old):
            return False
        write_atomically(new.path, json.dumps(new.to_document(), indent=2).encode() + b"\n")
    location.generation += (new.opts, new.choices) != (
        (old.opts, old.choices) if old else (None, ())
    )
    return True


def store_if_better(new: TuningEntry) -> bool:
    return store(new, lambda old: is_better(new, old))


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    location.generation += 1


def is_better(new: TuningEntry, old: TuningEntry) -> bool:
    """A pin beats a search. Times from different runs are compared by their speed-up."""

    def merit(entry: TuningEntry) -> tuple[bool, float, int, float]:
        gain = (entry.heuristic_seconds or 1) / entry.seconds if entry.seconds else 1
        is_changed = entry.opts is not None or entry.choices
        return entry.pinned, gain if is_changed else 1, entry.width, entry.budget or 0

    return (new.pinned and new != old) or merit(new) > merit(old)


def bundle() -> str:
    documents = [entry.to_document() for entry in entries()]
    whole = {"format": BUNDLE_FORMAT, "version": BUNDLE_VERSION, "entries": documents}
    return json.dumps(whole, indent=2) + "\n"


def read_bundle(path: str | os.PathLike[str]) -> list[TuningEntry]:
    documents = read_document(path, BUNDLE_FORMAT, BUNDLE_VERSION).get("entries")
    if not isinstance(documents, list):
        raise ValueError(f'cannot read {path}: it has no list of "entries"')
    found = []
    for number, document in enumerate(documents, 1):
        try:
            found.append(entry_of(document))
        except ValueError as error:
            raise ValueError(f"cannot read entry {number} of {path}: {error}") from None
    return found
