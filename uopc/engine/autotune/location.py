"""Where the tuning database keeps its entries, and whether they have changed.

A cached plan has to know that, and must not need the compiler to find out.
"""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import NamedTuple

from uopc.settings import tuning_folder
from uopc.target import Target, features_from_llvm

generation = 0  # Bumped when this process changes a schedule, to invalidate the plans in memory.


class Machine(NamedTuple):
    device: str
    arch: str
    features: str
    threads: int

    @staticmethod
    def of(target: Target) -> Machine:
        described = features_from_llvm(target) + "tf32" * target.tf32
        features = hashlib.blake2b(described.encode(), digest_size=4).hexdigest()
        return Machine(target.device, target.arch, features, target.threads)

    def __str__(self) -> str:
        return "-".join(map(str, self))


def folder_of(target: Target) -> Path:
    return tuning_folder() / str(Machine.of(target))


def stamps(ast_keys: list[str], target: Target) -> list[str]:
    """For each kernel or plan, a digest of its entry, or "" if it has none."""
    found = dict.fromkeys(ast_keys, "")
    if has_entries(target):
        folder = folder_of(target)
        for key in found:
            with contextlib.suppress(OSError):
                found[key] = hashlib.sha256((folder / f"{key}.json").read_bytes()).hexdigest()
    return [found[key] for key in ast_keys]


def has_entries(target: Target) -> bool:
    with contextlib.suppress(OSError, RuntimeError):
        return folder_of(target).is_dir()
    return False
