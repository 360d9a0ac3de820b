"""Renders chat templates in Jinja's sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from uopc.llm.checkpoint import import_optional

# These tags mark the assistant's words for training, and print nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_CUT = "\ud800"  # A lone surrogate, which no valid text contains.


class ChatTemplate:
    """Raises every fault in the template as a ValueError that begins with `label`."""

    def __init__(self, text: str, label: str) -> None:
        self._label, sandbox = label, _sandbox()
        try:
            self._compiled, self.variables = _compile(sandbox, _GENERATION_TAG.sub(_as_if, text))
        except Exception as error:  # Deep nesting, for one, gives a RecursionError.
            raise ValueError(f"{label}: {error}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return str(self._compiled.render(variables))
        except Exception as error:  # A template can make Python raise anything.
            raise ValueError(f"{self._label}: {error}") from None

    def render_unfinished(self, variables: Mapping[str, Any]) -> str:
        """Stops at the end of the last message's content, so that a model continues it."""
        messages: Sequence[Mapping[str, Any]] = variables["messages"]
        if not messages or not isinstance(content := messages[-1].get("content"), str):
            raise ValueError("continue_final_message: the last message must have a text")
        # The space after the cut shows whether the template trims what a message ends with.
        last = {**messages[-1], "content": f"{content}{_CUT} "}
        text = self.render({**variables, "messages": [*messages[:-1], last]})
        before, cut, after = text.rpartition(_CUT)
        if not cut:
            raise ValueError(f"{self._label}: it leaves out the message that is to be continued")
        return before if after.startswith(" ") else before.rstrip()


def _as_if(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


@functools.lru_cache(8)
def _compile(sandbox: Any, text: str) -> tuple[Any, frozenset[str]]:
    """Also returns the names of the variables that the template reads."""
    tree, meta = sandbox.parse(text), import_optional("jinja2.meta")
    variables = frozenset(meta.find_undeclared_variables(tree))
    return sandbox.from_string(tree), variables


@functools.cache
def _sandbox() -> Any:
    """The environment has no loader, so a template cannot include a file."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = import_optional("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox
