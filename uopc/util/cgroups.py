"""The CPU quotas that Linux's control groups put on this process.

A container, a systemd unit or a batch job may set one on the process's own group or on any group
above it, and all of them hold. /proc/self/cgroup names the process's group in each hierarchy, and
/proc/self/mountinfo says which part of a hierarchy is mounted where.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# By the type of file system (v1, v2), the files that hold the quota and then its period.
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def cpu_quotas(root: Path) -> dict[str, float]:
    """How many cores' worth of time each group allows. `root` is that of the file system.

    A group's key is its device and inode, which unlike its path are the same in every container.
    """
    quotas = {}
    for version, folder in _own_and_ancestor_groups(root):
        # Without a quota the files are absent, or say "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                status = folder.stat()
                quotas[f"{status.st_dev}:{status.st_ino}"] = quota / period
    return quotas


def _own_and_ancestor_groups(root: Path) -> Iterator[tuple[str, Path]]:
    own = {}
    for hierarchy, controllers, path in _rows(root / "proc/self/cgroup", r"(\d+):([^:\n]*):(.*)"):
        if hierarchy == "0" or "cpu" in controllers.split(","):
            own["cgroup2" if hierarchy == "0" else "cgroup"] = PurePosixPath(path)
    mount = r"\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S* (\S+)"
    for top, mount_point, version, options in _rows(root / "proc/self/mountinfo", mount):
        has_cpu = version == "cgroup2" or "cpu" in options.split(",")
        if has_cpu and version in own and own[version].is_relative_to(_unescaped(top)):
            group = own[version].relative_to(_unescaped(top))
            if ".." not in group.parts:  # Else the process is outside its cgroup namespace.
                for level in group, *group.parents:
                    yield version, root / _unescaped(mount_point) / level


def _rows(path: Path, pattern: str) -> list[tuple[str, ...]]:
    """The groups of each line that matches. Only Linux has these files."""
    try:
        return re.findall(f"^{pattern}$", os.fsdecode(path.read_bytes()), re.MULTILINE)
    except OSError:
        return []


def _unescaped(path: str) -> str:
    """mountinfo spells white space and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)
