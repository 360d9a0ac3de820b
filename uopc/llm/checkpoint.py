"""Finds a checkpoint's files, in a folder or on the hub."""

import importlib
import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from uopc.nn.files import StoredTensor, stored_tensors
from uopc.util.json_files import read_json
from uopc.util.warn import warn

UNSHARDED, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_OFFLINE = "HF_HUB_OFFLINE"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def import_optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        hint = "run pip install '.[llm]' in a clone of uopc"
        raise ImportError(f"this needs the package {module.partition('.')[0]}: {hint}") from None


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return path.suffix.lower() == ".gguf"
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _gguf_error(name: str) -> ValueError:
    hint = "give the model that it was made from, with config.json and safetensors weights"
    return ValueError(f"cannot run {name}: the format GGUF is unsupported: {hint}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class _OfflineError(FileNotFoundError):
    """The user has forbidden asking the hub, and its cache knows nothing of the file."""


class Checkpoint:
    """A folder, or a repository on the hub whose files are fetched when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(name), revision
        self._absent: set[str] = set()  # The hub's cache does not always record these.
        self._folder = Path(name) if Path(name).is_dir() else None
        if self._folder is not None:
            if revision is not None:
                warn(f"uopc ignores revision={revision!r}: {name} is a folder, not on the hub")
        elif is_gguf(Path(name)):
            raise _gguf_error(self.name)
        elif Path(name).exists():
            raise NotADirectoryError(f"{name} is a file: give the folder that has config.json")
        elif not (isinstance(name, str) and _HUB_NAME.fullmatch(name)):
            raise FileNotFoundError(f"{name} is neither a folder nor a name on the hub")

    def find(self, file: str) -> Path | None:
        """Returns None if the file does not exist. Raises if the hub cannot be reached to tell."""
        try:
            return self._fetch(file)
        except _OfflineError:
            warn(f"{self.name} is taken to have no {file}: none is cached, and {_OFFLINE} is set")
            return None

    def require(self, file: str) -> Path:
        if (path := self._fetch(file)) is None:
            raise self._missing_file_error(f"has no {file}")
        return path

    def _fetch(self, file: str) -> Path | None:
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None
        if file in self._absent:
            return None
        hub = import_optional("huggingface_hub")
        known = hub.try_to_load_from_cache(self.name, file, revision=self._revision)
        if known is not None:  # Anything but a path records that there is no such file.
            path = Path(known) if isinstance(known, str) else None
        else:
            path = self._download(hub, file)
        if path is None:
            self._absent.add(file)
        else:  # The other files must come from the same commit.
            self._revision = path.parents[file.count("/")].name
        return path

    def _download(self, hub: Any, file: str) -> Path | None:
        errors, name = hub.errors, self.name
        try:
            return Path(hub.hf_hub_download(name, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:  # For any failure that has no own class.
            cause = error.__cause__ or error
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
            if status == HTTPStatus.NOT_FOUND:  # From a mirror, without the hub's error code.
                return None
            if status == HTTPStatus.FORBIDDEN:
                raise PermissionError(f"the hub withholds {file} of {name}: {_LOG_IN}") from None
            if isinstance(cause, errors.OfflineModeIsEnabled):
                why = f"no {file} of {name} is cached, and {_OFFLINE} is set"
                raise _OfflineError(why) from None
            why = f"cannot reach the hub for {file} of {name} ({_first_line(cause)})"
            hint = f"try again, or set {_OFFLINE}=1 to make do with the files that are cached"
            raise ConnectionError(f"{why}: {hint}") from None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            why = f"{name} is gated: accept its terms on its page on the hub, and {_LOG_IN}"
            raise PermissionError(why) from None
        except errors.RepositoryNotFoundError:
            why = f"{name} is neither a folder nor public on the hub: if it is private, {_LOG_IN}"
            raise FileNotFoundError(why) from None
        except Exception as error:  # Each HTTP library has errors of its own.
            why = f"cannot get {file} of {name} from the hub: {_first_line(error)}"
            raise OSError(why) from None

    def _missing_file_error(self, what: str) -> Exception:
        """The error for a file that is absent, perhaps because the model is in another format."""
        if self._folder is None:  # By custom, such a repository says so in its name.
            holds_gguf = "gguf" in self.name.lower()
        else:
            holds_gguf = any(path.suffix.lower() == ".gguf" for path in self._folder.iterdir())
        if holds_gguf and not any(map(self._fetch, (UNSHARDED, INDEX))):
            return _gguf_error(self.name)
        where = "" if self._folder else " is no folder, and on the hub"
        return FileNotFoundError(f"{self.name}{where} {what}")

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        document = {} if (path := self.find(file)) is None else read_json(path)
        if not isinstance(document, dict):
            raise ValueError(f"cannot read {path}: expected a JSON object")
        return document

    def tensors(self) -> dict[str, StoredTensor]:
        is_sharded = False
        if self._folder is None:  # If the index is cached, there is no need to ask the hub.
            look_up = import_optional("huggingface_hub").try_to_load_from_cache
            is_sharded = isinstance(look_up(self.name, INDEX, revision=self._revision), str)
        if not is_sharded and (path := self._fetch(UNSHARDED)) is not None:
            return stored_tensors(path)
        if self._fetch(INDEX) is None:
            note = "pickles such as pytorch_model.bin can run code, and are not read"
            raise self._missing_file_error(f"has neither {UNSHARDED} nor {INDEX} ({note})")
        if not isinstance(weight_map := self.json(INDEX).get("weight_map"), dict):
            raise ValueError(f"{INDEX} of {self.name} has no weight_map")
        for shard in weight_map.values():
            if not isinstance(shard, str) or not _stays_inside(shard):
                raise ValueError(f"{INDEX} names {shard!r}, which is outside its folder")
        found: dict[str, StoredTensor] = {}
        for shard in sorted(set(weight_map.values())):
            tensors = stored_tensors(self.require(shard))
            if twice := sorted(found.keys() & tensors.keys()):
                raise ValueError(f"{self.name} has {twice[0]} in two shards")
            found |= tensors
        return found


Source = Checkpoint  # Tokenizers have been pickled with this name.


def _stays_inside(path: str) -> bool:
    return not re.search(r"[\\:\0]", path) and {"", ".", ".."}.isdisjoint(path.split("/"))
