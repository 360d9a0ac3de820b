"""The sizes of a decoder, read from a `config.json`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uopc.util.json_files import read_json

# Each field of ModelConfig, with the keys that a `config.json` may have for it.
ALIASES = {
    "num_layers": ("num_hidden_layers", "n_layer"),
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "intermediate_size": ("intermediate_size", "n_inner", "ffn_dim", "mlp_dim"),
    "num_attention_heads": ("num_attention_heads", "n_head", "num_heads"),
    "num_key_value_heads": ("num_key_value_heads", "num_kv_heads"),
    "vocab_size": ("vocab_size", "n_vocab"),
    "context_window": ("max_position_embeddings", "n_positions", "context_length", "seq_len"),
    "rms_norm_eps": ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
    "rope_theta": ("rope_theta", "rope_base"),
}
REQUIRED, OPTIONAL = tuple(ALIASES)[:4], tuple(ALIASES)[4:]
_FLOAT_FIELDS = ("rms_norm_eps", "rope_theta")
_MAX_LAYERS = 4096
_QWEN = (32, 4096, 22016, 32, 32, 151936, 32768, 1e-6)
# What `transformers` takes for a key that is absent, in the order of ALIASES, for the supported
# families. None means that the value is derived from other fields.
_DEFAULTS = {
    "llama": (32, 4096, 11008, 32, None, 32000, 2048, 1e-6),
    "mistral": (32, 4096, 14336, 32, 8, 32000, 131072, 1e-6),
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "gpt2": (12, 768, None, 12, None, 50257, 1024, 1e-5),
}
FAMILIES = tuple(_DEFAULTS)
_DEFAULT_THETAS = {
    family: theta
    for theta, families in {
        1e4: "llama mistral qwen2 qwen3 qwen2_moe qwen3_moe gemma gemma2 phi phi3 olmo olmo2 "
        "granite stablelm starcoder2 falcon gpt_neox gptj glm glm4 deepseek_v2 deepseek_v3",
        5e5: "cohere llama4_text mllama_text_model",
        1e6: "mixtral gemma3_text",
        2e6: "smollm3",
    }.items()
    for family in families.split()
}
_FAMILIES_OF_CLASSES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "GPT2LMHeadModel": "gpt2",
}


@dataclass(frozen=True)
class ModelConfig:
    """A decoder's sizes. A `vocab_size` or `context_window` of 0 is unknown.

    A `rope_theta` of 0 means no rotary positions.
    """

    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int = 0
    context_window: int = 0
    rms_norm_eps: float = 1e-5
    rope_theta: float = 0.0
    model_type: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        for name in ALIASES:
            least = int(name in (*REQUIRED, "num_key_value_heads"))
            read = as_float if name in _FLOAT_FIELDS else as_int
            object.__setattr__(self, name, read(name, getattr(self, name), least))
        if self.num_layers > _MAX_LAYERS:
            raise ValueError(f"num_layers is {self.num_layers}, and the most is {_MAX_LAYERS}")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> ModelConfig:
        """Reads a `config.json`, or the one in a folder."""
        file = Path(path) / "config.json" if Path(path).is_dir() else path
        document = read_json(file)
        try:
            return ModelConfig.from_dict(document)
        except ValueError as error:
            raise ValueError(f"cannot read {file}: {error}") from None

    @staticmethod
    def from_dict(document: Mapping[str, Any]) -> ModelConfig:
        """Takes a parsed `config.json`. Keys in a nested `text_config` take precedence."""
        scopes = _scopes(document)
        fields = {}
        for name, keys in ALIASES.items():
            found = [scope[key] for scope in scopes for key in keys if scope.get(key) is not None]
            if found:
                fields[name] = found[0]
        options = options_of(document)
        family = family_of(options)
        fields = _defaults(family, options, fields) | fields
        if family == "gpt2" and "hidden_size" in fields:
            fields.setdefault("intermediate_size", 4 * as_int("hidden_size", fields["hidden_size"]))
        if missing := [name for name in REQUIRED if name not in fields]:
            if family:  # Its keys may well have other names, so the missing one is not the cause.
                require_supported(document)
            keys = ALIASES[missing[0]]
            raise ValueError(f"it has no {missing[0]}: expected one of the keys {', '.join(keys)}")
        fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
        if (theta := rope_options(options).get("rope_theta")) is not None:
            fields["rope_theta"] = theta
        fields.setdefault("rope_theta", _DEFAULT_THETAS.get(family, 0.0))
        if family == "gpt2":  # It learns its positions, whatever stray key its config has.
            fields["rope_theta"] = 0.0
        return ModelConfig(**fields, model_type=family)


def _defaults(family: str, options: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Only an absent size gets a default. One that is null is unknown, or is derived later."""
    defaults = {
        name: value
        for name, value in zip(ALIASES, _DEFAULTS.get(family, ()), strict=False)
        if value is not None and (name in _FLOAT_FIELDS or options.keys().isdisjoint(ALIASES[name]))
    }
    heads = stated.get("num_attention_heads", defaults.get("num_attention_heads"))
    if isinstance(heads, int | float) and heads % defaults.get("num_key_value_heads", 1):
        defaults.pop("num_key_value_heads", None)  # The default would not divide the heads.
    return defaults


def require_supported(document: Any) -> None:
    if (family := family_of(options_of(document))) not in FAMILIES:
        named = document.get("model_type") or family
        what = f"the architecture {named!r} is unsupported" if named else "it has no model_type"
        raise ValueError(f"{what}: uopc runs {', '.join(FAMILIES)}")


def as_float(name: str, value: Any, least: float = 0) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not least <= value < 1e300:
        raise ValueError(f"{name} must be a finite number of at least {least}, got {value!r}")
    return float(value)


def as_int(name: str, value: Any, least: int = 1) -> int:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if not is_whole or not least <= value < 2**62:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def _scopes(document: Any) -> list[Mapping[str, Any]]:
    if not isinstance(document, Mapping):
        raise ValueError(f"expected a JSON object, got {type(document).__name__}")
    nested = document.get("text_config")
    return [nested, document] if isinstance(nested, Mapping) else [document]


def options_of(document: Any) -> dict[str, Any]:
    """The config's keys, overridden by those of a nested `text_config`."""
    return {key: value for scope in _scopes(document)[::-1] for key, value in scope.items()}


def rope_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    found = options.get("rope_scaling") or options.get("rope_parameters") or {}
    if not isinstance(found, Mapping):
        raise ValueError(f"rope_scaling and rope_parameters must be objects, got {found!r}")
    if found and options.get(key := "original_max_position_embeddings") is not None:
        found = {**found, key: options[key]}  # The outer one wins, as in `transformers`.
    theta = options.get("rope_parameters")
    if isinstance(theta, Mapping):
        theta = theta.get("full_attention", theta)
    if isinstance(theta, Mapping) and found.get("rope_theta") is None:
        return {**found, "rope_theta": theta.get("rope_theta")}
    return found


def family_of(options: Mapping[str, Any]) -> str:
    if options.get("model_type"):
        return str(options["model_type"])
    if isinstance(classes := options.get("architectures"), list) and classes:
        return _FAMILIES_OF_CLASSES.get(str(classes[0]), str(classes[0]))
    # The first GPT-2 files had neither key.
    has_its_keys = "n_embd" in options and ("n_ctx" in options or "n_positions" in options)
    has_inner_size = any(options.get(key) is not None for key in ALIASES["intermediate_size"])
    return "gpt2" if has_its_keys and not has_inner_size else ""
