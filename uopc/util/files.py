"""Writes files so that a reader, even after a crash, finds the old one or the whole new one."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

DRAFTS = f".{'[0-9a-f]' * 16}.tmp"  # What `write_atomically` leaves if it is killed.
_DRAFT_FOLDER_PREFIX = ".uopc-saving-"


def write_atomically(path: Path, data: bytes | Iterable[bytes | memoryview]) -> None:
    """For files that can be made again: it does not wait for the disk. Makes a missing folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        if isinstance(data, bytes):
            draft.write_bytes(data)
        else:
            with draft.open("wb") as file:
                file.writelines(data)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


@contextlib.contextmanager
def replacing(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """For a user's files. What the block writes at the given path becomes `destination`.

    The draft has a folder to itself, as a library that writes it may add temporary files. The
    folder is locked while it is in use, so the next save can remove one whose owner was killed.
    """
    path = Path(destination)
    is_stream = path.exists() and not (path.is_file() or path.is_dir())  # Such as /dev/stdout.
    path = path if is_stream else path.resolve()
    parent = Path(tempfile.gettempdir()) if is_stream else path.parent
    _remove_abandoned(parent)
    folder = parent / f"{_DRAFT_FOLDER_PREFIX}{os.urandom(8).hex()}"
    try:
        folder.mkdir()
        with exclusively(folder):
            (draft := folder / "draft").touch()
            permissions = (path if path.is_file() else draft).stat().st_mode
            yield draft
            with draft.open("rb+") as file:
                if is_stream:
                    with path.open("wb") as stream:
                        shutil.copyfileobj(file, stream)
                    return
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # Not every file system has permissions.
                draft.chmod(permissions & 0o777)
            draft.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(destination)) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(_DRAFT_FOLDER_PREFIX + "[0-9a-f]" * 16):
        with contextlib.suppress(OSError), _opened(folder) as handle:
            if os.listdir(folder):  # The owner of an empty one may be about to lock it.
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Locks a folder against other processes, where the file system has locks."""
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as handle:
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # A child that was forked meanwhile shares it.
                fcntl.flock(handle, fcntl.LOCK_UN)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield handle
    finally:
        os.close(handle)


def stamp_of(status: os.stat_result) -> str | None:
    """A text that changes whenever the file does.

    None if the file is so new that it could change again within one tick of its clock.
    """
    tick = 2e9 if status.st_ctime_ns % 10**9 == 0 else 2e7
    if time.time_ns() - status.st_ctime_ns < tick:
        return None
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return " ".join(map(str, fields))
