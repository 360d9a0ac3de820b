"""Adds the tokens that `tokenizer.json` lacks and the files beside it name, as `transformers` does.

`core` is the `tokenizers.Tokenizer` of `tokenizer.json`, and `options` is `tokenizer_config.json`.
"""

from collections.abc import Mapping
from typing import Any

from uopc.llm.checkpoint import Checkpoint, import_optional
from uopc.util.warn import warn

OPTIONS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_TABLE = "added_tokens_decoder"  # If the options have this key, the other two files are unused.
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which `transformers` numbers those that are new.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_END = "<|endoftext|>"
# What the tokenizer classes of `transformers` take for a role that the files leave out.
_DEFAULT_ROLES = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "GPT2": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
}
_CLASSES_OF_FAMILIES = {"qwen2": "Qwen2", "qwen3": "Qwen2", "gpt2": "GPT2"}


def read_options(source: Checkpoint) -> dict[str, Any]:
    options = source.json(OPTIONS_FILE)
    return options if _TABLE in options else options | source.json(SPECIAL_TOKENS)


def roles_of(options: Mapping[str, Any], family: str, core: Any) -> dict[str, Any]:
    """The tokens that have a name such as `eos_token`, by which templates know them.

    A default counts only if the vocabulary has that token.
    """
    kind = str(options.get("tokenizer_class") or _CLASSES_OF_FAMILIES.get(family))
    defaults = _DEFAULT_ROLES.get(kind.partition("Tokenizer")[0], {})
    given = {role: text for role, text in defaults.items() if core.token_to_id(text) is not None}
    given |= {key: value for key, value in options.items() if key.endswith("_token")}
    if isinstance(more := options.get("extra_special_tokens"), Mapping):
        given |= more
    ordered = dict.fromkeys(_ROLES) | given
    return {role: token for role, token in ordered.items() if text_of(token)}


def text_of(token: Any) -> str:
    """The files give a token as its text, or as an object with flags. Empty for anything else."""
    text = token.get("content") if isinstance(token, Mapping) else token
    return text if isinstance(text, str) else ""


def added_to(core: Any) -> Mapping[int, Any]:
    """A tokenizer's `AddedToken`s by id. The property came with tokenizers 1.0."""
    found = core.added_tokens if hasattr(core, "added_tokens") else core.get_added_tokens_decoder()
    return dict(found)


def missing_from(
    core: Any, source: Checkpoint, options: Mapping[str, Any], roles: Mapping[str, Any]
) -> list[Any]:
    """The `AddedToken`s that `core` lacks, or has with other flags, in the order of their ids."""
    special = list(roles.values())
    for key in "extra_special_tokens", "additional_special_tokens":  # These have no role.
        if isinstance(listed := options.get(key), list):
            special += filter(text_of, listed)
    numbered = _numbered(source, options, {*map(text_of, special)})
    own = added_to(core).values()
    present = {token.content for token in own}
    # The table's flags replace those in tokenizer.json, and the older files' do not.
    tokens = [x for x in numbered.values() if _TABLE in options or text_of(x) not in present]
    present.update(map(text_of, tokens))
    for token in special:
        if (text := text_of(token)) not in present:
            flags = token if isinstance(token, Mapping) else {}
            tokens.append({**flags, "content": text, "special": True})
            present.add(text)
    known, are_special = {*map(_content_and_flags, own)}, {x.content for x in own if x.special}
    wanted = [_added_token(token, text_of(token) in are_special) for token in tokens]
    return [token for token in wanted if _content_and_flags(token) not in known]


def warn_of_other_ids(core: Any, source: Checkpoint, options: Mapping[str, Any]) -> None:
    """New tokens are numbered consecutively, so a gap in the stated ids shifts those after it."""
    for number, token in _numbered(source, options, set()).items():
        if (found := core.token_to_id(text := text_of(token))) != number:
            warn(f"{source.name} gives {text!r} the id {number}, which uopc numbers {found}")
            return


def _numbered(source: Checkpoint, options: Mapping[str, Any], special: set[str]) -> dict[int, Any]:
    """The tokens that have an id in the files, in the order of those ids."""
    try:
        if _TABLE in options:
            tokens = {int(number): token for number, token in options[_TABLE].items()}
        else:
            ids = source.json(ADDED_TOKENS)
            tokens = {int(ids[text]): {"content": text, "special": text in special} for text in ids}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read the added tokens of {source.name}: {error}") from None
    return {number: tokens[number] for number in sorted(tokens) if text_of(tokens[number])}


def _content_and_flags(token: Any) -> tuple[Any, ...]:
    return token.content, *[getattr(token, flag) for flag in _FLAGS]


def _added_token(token: Any, is_special: bool) -> Any:
    given = token if isinstance(token, Mapping) else {}
    flags = {flag: bool(given[flag]) for flag in _FLAGS if flag in given}
    flags.setdefault("normalized", not flags.get("special"))
    flags["special"] = is_special or flags.get("special", False)  # Once special, always so.
    return import_optional("tokenizers").AddedToken(text_of(token), **flags)
