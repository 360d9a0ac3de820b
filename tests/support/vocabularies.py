"""Small `tokenizer.json` files of each kind, and models that say what they are told to."""

import json

import numpy as np

from tests.support.decoders import CONFIG, WEIGHTS, write
from uopc import llm

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_PLAIN = ["▁", *"abcdefgh", "▁a", "▁▁"]
_SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
_BYTE_LEVEL = {
    "type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False,
}  # fmt: skip
_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _SHOWN]
_LETTERS = {b: chr(b) for b in _SHOWN} | {b: chr(256 + n) for n, b in enumerate(_HIDDEN)}


def letters_for(data):
    """How a byte-level vocabulary names these bytes."""
    return "".join(map(_LETTERS.get, data))


def spelt(text):
    """The tokens with which a vocabulary with byte fallback spells a text."""
    return [_BYTES[byte] for byte in text.encode()]


def _chain(*decoders):
    return {"type": "Sequence", "decoders": list(decoders)}


# For each kind: its words, what comes before its model, and its decoder.
KINDS = {
    "byte fallback": (
        _BYTES + _PLAIN,
        _SPACES,
        _chain(
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ),
    ),
    "metaspace": (_BYTES + _PLAIN, _SPACES, _chain({"type": "ByteFallback"}, _SPACES)),
    "byte level": (
        # The last two end in the middle of a character, and one also begins in the middle of one.
        [*map(_LETTERS.get, range(256)), letters_for(b" \xe5"), letters_for(b"\xb1\xb1a\xe5\xb7")],
        _BYTE_LEVEL,
        _BYTE_LEVEL,
    ),
}


def write_tokenizer(folder, kind="byte fallback", **options):
    """Gives the id of each token. `options` are those of `tokenizer_config.json`."""
    words, before, decoder = KINDS[kind]
    ids = {word: number for number, word in enumerate(SPECIAL + words)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    described = {
        "version": "1.0",
        "added_tokens": [{"id": ids[x], "content": x, "special": True, **flags} for x in SPECIAL],
        "pre_tokenizer": before,
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": ids, "merges": [], "byte_fallback": before is _SPACES},
    }
    (folder / "tokenizer.json").write_text(json.dumps(described))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return ids


def scripted(folder, script=(), kind="byte fallback", **options):
    """A model in which each of the up to 16 tokens of `script` is followed by the next."""
    ids, shape = write_tokenizer(folder, kind, **options), (280, CONFIG["hidden_size"])
    weights = {name: np.full_like(x, x.ndim == 1) for name, x in WEIGHTS.items()}
    table, head = np.zeros(shape, "f"), np.zeros(shape, "f")
    for place, token in enumerate(script[:-1]):
        table[ids[token], place] = head[ids[script[place + 1]], place] = 1
    weights |= {"model.embed_tokens.weight": table, "lm_head.weight": head}
    return llm.load(write(folder, weights, vocab_size=len(table), eos_token_id=ids["</s>"]))
