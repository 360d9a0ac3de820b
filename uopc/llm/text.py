"""Turns tokens into text as they come, and ends that text at stop strings.

Decoding each token alone would be wrong: a character may span several tokens, and a token's text
depends on whether anything comes before it.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

_REPLACEMENT = "\ufffd"  # A decoder's output for invalid or incomplete bytes.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # As the error handler "surrogateescape" writes one.
_CONTEXT = 4  # The prompt's last tokens to look at. A UTF-8 character has at most 4 bytes.
_SURROGATES = range(0xD800, 0xE000)  # No decoded text has these, so they can stand for tokens.


class Detokenizer:
    """Returns the text that each token adds, in whole characters, by decoding a sliding window.

    `name_of` gives a token's name in the vocabulary, or None if the token has no text.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], name_of: Callable[[int], str | None],
        after: Sequence[int],
    ) -> None:  # fmt: skip
        self._decode, self._name_of = decode, name_of
        self._window: list[int] = []  # From the last token that ended a character, inclusive.
        self._emitted = ""  # The part of the window's text that has been returned.
        self._bytes = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._prompt_bytes = 0  # How many of the bytes buffered in `_bytes` are the prompt's.
        for token in [token for token in map(int, after) if name_of(token) is not None][-_CONTEXT:]:
            self._add(token)
        self._emitted, self._prompt_bytes = decode(self._window), len(self._bytes.getstate()[0])

    def pieces(self, ids: Iterable[int], marks: Mapping[int, str]) -> Iterator[str]:
        """`marks` gives the text to show for some special tokens, as in `StopStrings`."""
        for token in map(int, ids):
            if piece := self._add(token) + marks.get(token, ""):
                yield piece
        # What was held back as the start of a character that never ended.
        if rest := self._byte_text(b"", is_final=True) + self._window_text(is_final=True):
            yield rest

    def _add(self, token: int) -> str:
        if (name := self._name_of(token)) is None:
            return ""
        if (byte := self._byte_of(token, name)) is not None:
            text = self._window_text(is_final=True) + self._byte_text(bytes([byte]))
            self._restart_at(token)
            return text
        self._window.append(token)
        return self._byte_text(b"", is_final=True) + self._window_text()

    def _byte_of(self, token: int, name: str) -> int | None:
        """The byte that a token of a vocabulary with byte fallback spells.

        Such a vocabulary's own decoder discards a whole run of bytes if any is invalid, so they
        are decoded here. A space that opens the text is left to that decoder, which may strip it.
        """
        if not (match := _BYTE_TOKEN.fullmatch(name)) or self._decode([token]) == name:
            return None
        return int(match[1], 16) if self._window or match[1] != "20" else None

    def _byte_text(self, data: bytes, is_final: bool = False) -> str:
        text = self._bytes.decode(data, is_final)
        if text and self._prompt_bytes:
            is_broken = _STRAY_BYTE.match(text) is not None
            text, self._prompt_bytes = text[self._prompt_bytes * is_broken :], 0
        return _STRAY_BYTE.sub(_REPLACEMENT, text)

    def _window_text(self, is_final: bool = False) -> str:
        text = self._decode(self._window)
        whole = text if is_final else text.rstrip(_REPLACEMENT)
        # A character that the prompt left unfinished differs from `_emitted`, and so counts as new.
        differs = (n for n, (a, b) in enumerate(zip(self._emitted, text, strict=False)) if a != b)
        new = whole[next(differs, len(self._emitted)) :]
        if whole == text and self._window:
            self._restart_at(self._window[-1])
        elif new:
            self._emitted = whole
        return new

    def _restart_at(self, token: int) -> None:
        self._window, self._emitted = [token], self._decode([token])


class StopStrings:
    """Special tokens show no text, but a stop string may name one, or the start of one.

    Each such token gets a mark, a character that stands for it while stop strings are sought.
    """

    def __init__(self, stops: Sequence[str], special_tokens: Mapping[int, str]) -> None:
        named = {
            token: text
            for token, text in special_tokens.items()
            if any(text in stop or text.startswith(stop) for stop in stops)
        }
        longest_first = sorted(named, key=lambda token: -len(named[token]))
        self.marks = dict(zip(longest_first, map(chr, _SURROGATES), strict=False))
        self._stops = set(stops)
        for stop in stops:
            marked = stop
            for token, mark in self.marks.items():
                marked = marked.replace(named[token], mark)
                if named[token].startswith(stop):
                    self._stops.add(mark)
            self._stops.add(marked)

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """The text before the first stop string, from pieces with marks in them."""
        unmarked = dict.fromkeys(map(ord, self.marks.values()))
        return filter(None, (x.translate(unmarked) for x in until(pieces, [*self._stops])))


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if indices := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(indices)]
            break
        starts = (n for n in range(len(held)) if any(s.startswith(held[n:]) for s in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
