"""The results of searches: a JSON file per kernel and target, so that writers never collide."""

from __future__ import annotations

import hashlib
import json
import warnings
from pathlib import Path
from typing import NamedTuple

from uopc import settings
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt, OptOps
from uopc.runtime.cache import write_atomically
from uopc.target import Target

FORMAT, VERSION = "uopc tuning entry", 1
_LARGEST_FILE = 1 << 20


class Entry(NamedTuple):
    opts: tuple[Opt, ...] | None  # None where nothing beat the heuristic.
    width: int
    seconds: float | None = None
    heuristic_seconds: float | None = None


def _describe(target: Target) -> dict[str, str | int]:
    features = hashlib.blake2b(target.features.encode(), digest_size=4).hexdigest()
    return {
        "device": target.device,
        "arch": target.arch,
        "features": features,
        "threads": target.threads,
    }


def path_of(kernel: Kernel, target: Target) -> Path:
    machine = "-".join(map(str, _describe(target).values()))
    return settings.cache_folder() / "tuning" / machine / f"{kernel.ast.key.hex()}.json"


def read(kernel: Kernel, target: Target) -> Entry | None:
    path = path_of(kernel, target)
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_LARGEST_FILE))
        if (stored["format"], stored["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is not version {VERSION} of a {FORMAT}")
        steps = stored["opts"]
        opts = None if steps is None else tuple([_parse(step) for step in steps])
        return Entry(opts, int(stored["width"]), stored["seconds"], stored["heuristic_seconds"])
    except OSError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        warnings.warn(f"uopc skips the tuning entry {path}: {error!r}", stacklevel=2)
        return None


def _parse(step: str) -> Opt:
    name, _, numbers = step.removesuffix(")").partition("(")
    return Opt(OptOps[name], *[int(number) for number in numbers.split(",") if number])


def write(kernel: Kernel, target: Target, entry: Entry) -> None:
    stored = {
        "format": FORMAT,
        "version": VERSION,
        "name": kernel.name,
        "kernel": kernel.ast.key.hex(),
        "target": _describe(target),
        **entry._asdict(),
        "opts": None if entry.opts is None else list(map(str, entry.opts)),
    }
    path = path_of(kernel, target)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(stored, indent=2).encode() + b"\n")
    except OSError as error:
        warnings.warn(f"uopc cannot store a tuning result in {path.parent}: {error}", stacklevel=2)
