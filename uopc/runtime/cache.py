"""Machine code, plans and weights on disk.

The cache is never trusted: any fault is a miss or a skipped write.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from uopc import settings
from uopc.util.files import DRAFTS, write_atomically

_HEADER = b"uopc code 1\n"
_CHECKSUM_BYTES = 32
_DISK_BLOCK = 4096  # The least space that a file takes.
_SLACK = 8  # Trimming frees 1/8 of the limit, and runs again once that much has been written.
_OLDEST_DRAFT_SECONDS = 3600
# The folder may be one of the user's own, so only files with such names are ever removed.
_OWN_FILES = {
    "code": r"[0-9a-f]{32,64}(-[a-z]+)?", "weights": r"[0-9a-f]{40}",
    "faults": r"[0-9a-f]{12}\.json",
}  # fmt: skip


def key_for(*parts: object) -> str:
    """The name of an entry that follows from `parts`, as they print, under this very uopc."""
    return hashlib.sha256(_package_digest() + repr(parts).encode()).hexdigest()[:40]


@functools.cache
def _package_digest() -> bytes:
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(Path(__file__).parent.parent):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".ll")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.digest()


def read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: a "~" with no home folder to expand to.
        return None
    data = entry[len(_HEADER) + _CHECKSUM_BYTES :]
    return data if entry.startswith(_HEADER + _checksum(key, data)) else None


def read_json(key: str) -> Any:
    return None if (data := read(key)) is None else json.loads(data)


def write_json(key: str, document: Any) -> None:
    write(key, json.dumps(document, separators=(",", ":")).encode())


def write(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        write_atomically(_path(key), entry := _HEADER + _checksum(key, data) + data)
        account_for(len(entry))


def has_room_for(nbytes: int) -> bool:
    """Whether a file is small enough to be kept, beside another such file and some code."""
    limit = settings.current().cache_mb << 20
    return 2 * (nbytes + _DISK_BLOCK) <= limit - limit // _SLACK


def account_for(nbytes: int) -> None:
    """Counts a new file, and trims the cache when enough has been written since the last trim.

    Every process appends a byte per disk block to one tally file, which needs no lock or listing.
    """
    folder, limit = settings.cache_folder(), settings.current().cache_mb << 20
    tally = folder / ".uopc-tally"
    with contextlib.suppress(OSError):  # If it is another user's, it is replaced.
        handle = os.open(tally, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with open(handle, "ab", buffering=0) as file:
            file.write(b"." * (_on_disk(nbytes) // _DISK_BLOCK))
            if file.tell() * _DISK_BLOCK <= limit // _SLACK:
                return
    with contextlib.suppress(OSError):
        tally.unlink()  # First, so that what others write meanwhile counts towards the next time.
    _trim(folder, limit - limit // _SLACK)


def _trim(folder: Path, most_bytes: int) -> None:
    """Removes the least recently used files. A reader that loses the race sees a miss."""
    files = []
    for name, pattern in _OWN_FILES.items():
        for path in (folder / name).glob("*"):
            with contextlib.suppress(OSError):
                if re.fullmatch(pattern, path.name):
                    stat = path.stat()
                    files.append((max(stat.st_atime, stat.st_mtime), _on_disk(stat.st_size), path))
    excess = sum(size for _, size, _ in files) - most_bytes
    for _, size, path in sorted(files):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            excess -= size
    for path in (
        x for name in ("code", "weights", "tuning/*") for x in folder.glob(f"{name}/{DRAFTS}")
    ):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _OLDEST_DRAFT_SECONDS:
                path.unlink()


def _on_disk(nbytes: int) -> int:
    return nbytes + -nbytes % _DISK_BLOCK


def _path(key: str) -> Path:
    return settings.cache_folder() / "code" / key


def _checksum(key: str, data: bytes) -> bytes:
    """Covers the key too, so an entry under the wrong name is a miss."""
    return hashlib.sha256(key.encode() + b"\0" + data).digest()
