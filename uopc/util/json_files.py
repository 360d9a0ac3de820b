"""Reads and writes JSON files, within limits, and says what is wrong with a bad one."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from uopc.util.files import replacing

LARGEST_BYTES, DEEPEST = 64 << 20, 100
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, OverflowError)


def read_json(path: str | os.PathLike[str], largest: int = LARGEST_BYTES) -> Any:
    """The file may be in UTF-8, 16 or 32, with or without a byte-order mark."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe.
        data = b"" if size > largest else file.read(size or min(largest, LARGEST_BYTES) + 1)
    if max(size, len(data)) > largest:
        raise ValueError(f"cannot read {path}: it is larger than {largest >> 20} MiB")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
        if _depth(document) <= DEEPEST:
            return document
    except RecursionError:
        pass
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    raise ValueError(f"cannot read {path}: it is nested too deeply, over {DEEPEST} levels")


def _depth(document: Any) -> int:
    """The parser takes more levels than `repr` and other code that recurses later."""
    depth, level = 0, [document]
    while level := [value for value in level if isinstance(value, (list, dict))]:
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]
        depth += 1
    return depth


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        key = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"an object has the key {key!r} twice")
    return members


def read_document(
    path: str | os.PathLike[str], kind: str, version: int, largest: int = LARGEST_BYTES
) -> dict[str, Any]:
    document = read_json(path, largest)
    try:
        return checked(document, kind, version)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def write_document(path: str | os.PathLike[str], text: str, largest: int = LARGEST_BYTES) -> None:
    """Replaces an old file only with a whole one that can be read again."""
    if len(data := text.encode()) > largest:
        raise ValueError(f"cannot write {path}: it would be larger than {largest >> 20} MiB")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(data)


def checked(document: Any, kind: str, version: int) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f'expected an object with "format": "{kind}"')
    if (found := document.get("version")) not in range(1, version + 1):
        raise ValueError(f"it has version {found!r}, and this uopc reads up to {version}")
    return document
