"""Named arrays in .npy, .npz and safetensors files, for the commands that run models."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uopc.nn.state import safe_load, safe_save
from uopc.tensor import Tensor
from uopc.util.files import replacing

SUFFIXES = (".npy", ".npz", ".safetensors")
_MAX_ARRAYS, _MAX_UNPACKED_BYTES = 1 << 16, 16 << 30


def read_inputs(words: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    """Each word is NAME=FILE, a file of named arrays, or a .npy file for the next of `names`."""
    found: dict[str, Any] = {}
    unnamed = []
    for word in words:
        has_name = not Path(word).exists() and "=" in word
        name, path = word.split("=", 1) if has_name else ("", word)
        arrays = _read(Path(path))
        if name:
            if len(arrays) != 1 and name not in arrays:
                raise ValueError(f"{path} has {list(arrays)}, and none of them is {name!r}")
            arrays = {name: arrays.get(name, next(iter(arrays.values())))}
        for key, array in arrays.items():
            if key in found:
                raise ValueError(f"the input {key!r} is given twice")
            if key:
                found[key] = array
            else:
                unnamed.append(array)
    if len(unnamed) > len(free := [name for name in names if name not in found]):
        raise ValueError(f"too many .npy files: the inputs are {list(names)}")
    return found | dict(zip(free, unnamed, strict=False))


def _read(path: Path) -> dict[str, Any]:
    if _suffix_of(path) == ".safetensors":
        return dict(safe_load(path))
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else _unpacked(loaded)
        except Exception as error:  # NumPy lets through those of zipfile, zlib and tokenize.
            raise ValueError(f"{path} is not a whole NumPy file of numbers: {error}") from None
    if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise ValueError(f"{path}: {others[0]!r} is not an array")
    return arrays


def _unpacked(archive: Any) -> dict[str, Any]:
    """A small archive can stand for more than fits in memory."""
    sizes = [member.file_size for member in archive.zip.infolist()]
    if len(sizes) > _MAX_ARRAYS or sum(sizes) > _MAX_UNPACKED_BYTES:
        raise ValueError(f"it has over {_MAX_ARRAYS} arrays or {_MAX_UNPACKED_BYTES >> 30} GiB")
    return dict(archive)


def check_output(path: Path, names: Sequence[str]) -> None:
    """Raises before the model runs, if `write_outputs` would fail for this path."""
    if _suffix_of(path) == ".npy" and len(names) != 1:
        raise ValueError(f"a .npy file holds one array, not {list(names)}: use .npz")
    if not path.resolve().parent.is_dir():
        raise ValueError(f"cannot write {path}: {path.parent} is not a folder")


def write_outputs(path: Path, outputs: Mapping[str, Tensor]) -> None:
    if (suffix := _suffix_of(path)) == ".safetensors":
        safe_save(outputs, path)
        return
    with replacing(path) as draft, draft.open("wb") as file:
        if suffix == ".npy":
            np.save(file, next(iter(outputs.values())).numpy())
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez cannot take every name.
            for name, tensor in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, tensor.numpy())


def _suffix_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise ValueError(f"{path}: expected a name that ends in {', '.join(SUFFIXES)}")
    return suffix
