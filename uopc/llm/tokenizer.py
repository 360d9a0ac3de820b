"""A model's tokenizer: text and chat messages to tokens, and tokens back to text."""

import functools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from uopc.llm import added_tokens
from uopc.llm.added_tokens import ADDED_TOKENS, OPTIONS_FILE, SPECIAL_TOKENS
from uopc.llm.chat import ChatTemplate
from uopc.llm.checkpoint import Checkpoint, import_optional
from uopc.llm.text import Detokenizer, StopStrings
from uopc.util.warn import suggestion, warn

CORE_FILE = "tokenizer.json"
# The templates by name. The second serves chats that come with tools.
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
FILES = (CORE_FILE, OPTIONS_FILE, SPECIAL_TOKENS, ADDED_TOKENS, *_TEMPLATES.values())
_CONTINUE = "continue_final_message"


class Tokenizer:
    """Converts between text and token ids. Get one from `Model.tokenizer`."""

    def __init__(self, source: Checkpoint, family: str) -> None:
        self._source, tokenizers = source, import_optional("tokenizers")
        path = source.require(CORE_FILE)
        self._options = options = added_tokens.read_options(source)
        self._assigned: list[str | None] = []  # The chat template, once one is assigned.
        try:
            editable = tokenizers.Tokenizer.from_file(str(path))
            self._core = _prepare(editable)
        except Exception as error:  # The package has no error class of its own.
            raise ValueError(f"cannot read {path}: {error}") from None
        self._roles = added_tokens.roles_of(options, family, self._core)
        if missing := added_tokens.missing_from(self._core, source, options, self._roles):
            editable.add_tokens(missing)
            self._core = _prepare(editable)
            added_tokens.warn_of_other_ids(self._core, source, options)
        added = added_tokens.added_to(self._core)
        self._special = {number: token.content for number, token in added.items() if token.special}
        if options.get("split_special_tokens"):
            warn(f"uopc ignores split_special_tokens in {OPTIONS_FILE} of {source.name}")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds those that the model expects around a text, such as BOS."""
        if not isinstance(text, str):
            raise TypeError(f"encode: expected a string, got {type(text).__name__}")
        text.encode()  # A lone surrogate gets Python's error, which says where it is.
        return list(self._core.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Bytes that form no whole character become U+FFFD."""
        return str(self._core.decode([*map(int, ids)], skip_special_tokens))

    def pieces(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they come, in whole characters and without special tokens.

        `after` is the ids that came before. They matter because some vocabularies drop the first
        space of a text, and because a character may have begun among them.
        """
        yield from Detokenizer(self.decode, self._name_of, after).pieces(ids, {})

    def _name_of(self, token: int) -> str | None:
        """None for a special token, and for a row of the embedding beyond the vocabulary."""
        return None if token in self._special else self._core.id_to_token(token)

    @property
    def chat_template(self) -> str | None:
        """The model's Jinja template, or None if it has none. Another can be assigned."""
        return self._assigned[0] if self._assigned else self._own_template

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self._assigned = [template]

    @functools.cached_property
    def _own_template(self) -> str | None:
        return self._template_named("default")

    @functools.cached_property
    def _tool_template(self) -> str | None:
        return self._template_named("tool_use")

    def _template_named(self, name: str) -> str | None:
        """Templates in files of their own replace all of those in the options."""
        if self._source.find(_TEMPLATES["default"]) is not None:
            path = self._source.find(_TEMPLATES[name])
            return None if path is None else path.read_text("utf-8-sig")
        stated = self._options.get("chat_template")
        if isinstance(stated, list):
            stated = {t.get("name"): t.get("template") for t in stated if isinstance(t, dict)}
        template = (stated if isinstance(stated, dict) else {"default": stated}).get(name)
        return template if isinstance(template, str) and template else None

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:  # fmt: skip
        """Each message has a "role" and a "content". The template also sees `variables`.

        With `continue_final_message=True` the text ends inside the last message.
        """
        template, is_unfinished = template_for(self, variables), variables.pop(_CONTINUE, False)
        if not isinstance(messages, list | tuple) or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise TypeError('expected a list of messages like {"role": "user", "content": "Hi"}')
        for name, value in variables.items():
            if name not in template.variables and value is not None:
                hint = suggestion(name, [*template.variables, _CONTINUE])
                warn(f"the chat template of {self._source.name} ignores {name!r}{hint}")
        given: dict[str, Any] = {"tools": None, "documents": None, "messages": messages}
        given |= {role: added_tokens.text_of(token) for role, token in self._roles.items()}
        given |= {"add_generation_prompt": add_generation_prompt and not is_unfinished, **variables}
        return template.render_unfinished(given) if is_unfinished else template.render(given)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:  # fmt: skip
        """Encodes `render_chat`'s text. It adds no special tokens: the template writes them."""
        return self.encode(self.render_chat(messages, add_generation_prompt, **variables), False)


def template_for(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> ChatTemplate:
    """A chat with tools gets the model's tool template, unless the user has assigned one."""
    has_tools = variables.get("tools") is not None and not tokenizer._assigned
    if (text := (has_tools and tokenizer._tool_template) or tokenizer.chat_template) is None:
        raise ValueError(f"{tokenizer._source.name} has no chat template")
    return ChatTemplate(text, f"the chat template of {tokenizer._source.name}")


def stream_text(
    tokenizer: Tokenizer, ids: Iterable[int], after: Sequence[int], stop_strings: Sequence[str],
    stop_tokens: Collection[int],
) -> Iterator[str]:  # fmt: skip
    """`Tokenizer.pieces`, without the stop tokens, and cut before the first stop string."""
    stops = StopStrings(stop_strings, tokenizer._special)
    shown = (token for token in ids if token not in stop_tokens or token in stops.marks)
    detokenizer = Detokenizer(tokenizer.decode, tokenizer._name_of, after)
    return stops.cut(detokenizer.pieces(shown, stops.marks))


def files_to_save(owner: Tokenizer | Checkpoint) -> dict[str, str]:
    """The text of each of `FILES` that exists, with a tokenizer's assigned template, if any."""
    source = owner if isinstance(owner, Checkpoint) else owner._source
    paths = {name: source.find(name) for name in FILES}
    files = {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}
    if isinstance(owner, Tokenizer) and owner._assigned:
        files = {name: text for name, text in files.items() if name not in _TEMPLATES.values()}
        options = {k: v for k, v in source.json(OPTIONS_FILE).items() if k != "chat_template"}
        files[OPTIONS_FILE] = json.dumps(options, indent=2)
        if owner.chat_template is not None:
            files[_TEMPLATES["default"]] = owner.chat_template
    return files


def _prepare(core: Any) -> Any:
    """Turns off truncation and padding. From tokenizers 1.0 on, it also has to be compiled."""
    if hasattr(core, "compile"):
        core.truncation = core.padding = None
        return core.compile()
    core.no_truncation()
    core.no_padding()
    return core
