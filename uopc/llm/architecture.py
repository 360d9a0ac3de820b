"""The options in a config besides its sizes, and the names and shapes of the weights it implies."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from uopc.llm import rope_scaling
from uopc.llm.config import ModelConfig, as_int, options_of, require_supported, rope_options

_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}
# Options that would change the result, each with the one value, besides null, that does not.
_NEUTRAL: dict[str, Any] = {
    "quantization_config": None,
    "compression_config": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "partial_rotary_factor": 1,
    "rotary_pct": 1,
    "rope_interleaved": False,
    "clip_qkv": None,
    "alibi": False,
    "attention_chunk_size": None,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "pruned_heads": {},
    "per_layer_config": {},
    "num_local_experts": 0,
    "num_experts": 0,
    "vision_config": None,
    "audio_config": None,
}


def _is_float8(key: str, option: Any) -> bool:
    """Whether it says that weights are 8-bit floats with scales, which `Weights` multiplies out."""
    if key != "quantization_config" or not isinstance(option, dict):
        return False
    is_named = option.get("quant_method") in ("fp8", "fbgemm_fp8")
    return is_named or option.get("format") == "float-quantized"


class Module(NamedTuple):
    """`name.weight` in a checkpoint, and perhaps `name.bias`."""

    name: str
    shape: tuple[int, ...]  # Of a matrix, (outputs, inputs), however it is stored.
    has_bias: bool = False
    is_transposed: bool = False

    def tensors(self) -> dict[str, tuple[int, ...]]:
        weight = {f"{self.name}.weight": self.shape[::-1] if self.is_transposed else self.shape}
        return weight | ({f"{self.name}.bias": self.shape[:1]} if self.has_bias else {})


class Architecture:
    """A validated `config.json`. Raises a ValueError for any option that uopc cannot honour."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        require_supported(document)
        self.config = config = ModelConfig.from_dict(document)
        self.options = options = options_of(document)
        self.is_gpt2 = config.model_type == "gpt2"
        self.rope = rope_options(options)
        self._require_supported_options()
        heads, width = config.num_attention_heads, config.hidden_size
        stated = options.get("head_dim", 128 if config.model_type == "qwen3" else None)
        self.head_dim = width // heads if stated is None else as_int("head_dim", stated)
        if stated is None and width % heads:
            raise ValueError(f"{heads} heads do not divide the hidden_size {width}")
        activation = options.get("activation_function", "gelu_new") if self.is_gpt2 else "gelu_new"
        self.gelu = _GELUS[activation]
        self.windows = self._windows()
        self.is_tied = bool(options.get("tie_word_embeddings", self.is_gpt2))
        self.prefix = "transformer." if self.is_gpt2 else "model."
        table, norm = ("wte", "ln_f") if self.is_gpt2 else ("embed_tokens", "norm")
        self.embedding = Module(self.prefix + table, (config.vocab_size, width))
        self.positions = Module(f"{self.prefix}wpe", (config.context_window, width))
        self.norm = Module(self.prefix + norm, (width,), self.is_gpt2)
        self.head = Module("lm_head", (config.vocab_size, width))

    def _require_supported_options(self) -> None:
        config, options = self.config, self.options
        classes = options.get("architectures")
        for name in map(str, classes if isinstance(classes, list) else ()):
            if "For" in name and not name.endswith(("CausalLM", "ConditionalGeneration")):
                raise ValueError(f"the architecture {name!r} is unsupported: it predicts no tokens")
        for scope in options, self.rope:
            for key, neutral in _NEUTRAL.items():
                if scope.get(key) not in (None, neutral) and not _is_float8(key, scope[key]):
                    raise ValueError(f"the option {key}={str(scope[key])[:80]} is unsupported")
        key = "activation_function" if self.is_gpt2 else "hidden_act"
        known = [*_GELUS] if self.is_gpt2 else ["silu", "swish"]
        if (activation := options.get(key, known[0])) not in known:
            raise ValueError(f"{key}={activation!r} is unsupported: expected {', '.join(known)}")
        if (kind := rope_scaling.kind_of(self.rope)) not in rope_scaling.KINDS:
            expected = ", ".join(rope_scaling.KINDS)
            raise ValueError(f"rope_scaling of type {kind!r} is unsupported: expected {expected}")
        if any(isinstance(value, Mapping) for value in self.rope.values()):
            raise ValueError("rope_parameters that differ by layer are unsupported")
        if not config.vocab_size or (self.is_gpt2 and not config.context_window):
            raise ValueError(f"it has no {'n_positions' if config.vocab_size else 'vocab_size'}")
        if config.num_attention_heads % (groups := config.num_key_value_heads):
            raise ValueError(f"num_key_value_heads={groups} does not divide the heads")

    def _windows(self) -> list[int]:
        """Each layer's sliding attention window, or 0 for full attention."""
        options, family, count = self.options, self.config.model_type, self.config.num_layers
        is_qwen = family in ("qwen2", "qwen3")
        has_window = options.get("use_sliding_window") if is_qwen else family == "mistral"
        stated = options.get("sliding_window", 4096) if has_window else None
        window = 0 if stated is None else as_int("sliding_window", stated)
        if (kinds := options.get("layer_types")) is None:
            first = as_int("max_window_layers", options.get("max_window_layers", 28), 0) * is_qwen
            return [window * (layer >= first) for layer in range(count)]
        allowed = ["full_attention", "sliding_attention"][: 1 + bool(window)]
        if not isinstance(kinds, list) or len(kinds) < count:
            raise ValueError(f"layer_types must list {count} layers")
        if unknown := [kind for kind in kinds if kind not in allowed]:
            raise ValueError(f"layer_types has {unknown[0]!r}, which is unsupported in this config")
        return [window * (kind == "sliding_attention") for kind in kinds]

    @property
    def max_positions(self) -> int:
        """The most positions that the model can tell apart, or 0 for any number."""
        is_limited = self.is_gpt2 or rope_scaling.kind_of(self.rope) == "dynamic"
        return self.config.context_window * is_limited

    def attention_scale(self, layer: int) -> float:
        scale: float = self.head_dim**-0.5
        if not self.is_gpt2:
            return scale
        scale = scale if self.options.get("scale_attn_weights", True) else 1.0
        return scale / (layer + 1) if self.options.get("scale_attn_by_inverse_layer_idx") else scale

    def layer(self, number: int) -> dict[str, Sequence[Sequence[Module]]]:
        """Maps each op that has weights to the modules of its first, second... node in a layer."""
        config, family = self.config, self.config.model_type
        width, inner = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * self.head_dim
        keys = config.num_key_value_heads * self.head_dim
        start = f"{self.prefix}{'h' if self.is_gpt2 else 'layers'}.{number}."

        def module(name: str, *shape: int, bias: bool = self.is_gpt2) -> Module:
            return Module(start + name, shape, bias, self.is_gpt2 and len(shape) == 2)

        if self.is_gpt2:
            up, down = module("mlp.c_fc", inner, width), module("mlp.c_proj", width, inner)
            return {
                "LAYERNORM": [[module("ln_1", width)], [module("ln_2", width)]],
                "LINEAR_QKV": [[module("attn.c_attn", queries + 2 * keys, width)]],
                "ATTENTION": [[module("attn.c_proj", width, queries)]],
                "LINEAR": [[up], [down]],
            }
        has_bias = family in ("llama", "qwen3") and bool(self.options.get("attention_bias"))
        mlp_bias = family == "llama" and bool(self.options.get("mlp_bias"))
        qkv = [
            module(f"self_attn.{name}_proj", size, width, bias=has_bias or family == "qwen2")
            for name, size in zip("qkv", (queries, keys, keys), strict=True)
        ]
        gate_and_up = [module(f"mlp.{n}_proj", inner, width, bias=mlp_bias) for n in ("gate", "up")]
        norms = [module(f"self_attn.{n}_norm", self.head_dim) for n in "qk" if family == "qwen3"]
        return {
            "RMSNORM": [[module(f"{n}_layernorm", width)] for n in ("input", "post_attention")],
            "LINEAR_QKV": [qkv],
            "ATTENTION": [[module("self_attn.o_proj", width, queries, bias=has_bias), *norms]],
            "LINEAR": [gate_and_up, [module("mlp.down_proj", width, inner, bias=mlp_bias)]],
        }

    def modules(self) -> Iterator[Module]:
        """Every module except the head, which may be tied to the embedding."""
        yield from [self.embedding, *[self.positions] * self.is_gpt2, self.norm]
        for number in range(self.config.num_layers):
            for occurrences in self.layer(number).values():
                yield from (module for modules in occurrences for module in modules)

    def norm_before(self, matrix: Module) -> Module | None:
        """The norm whose output a layer's matrix multiplies, if there is one."""
        for layer in map(self.layer, range(self.config.num_layers)):
            norms = layer["LAYERNORM" if self.is_gpt2 else "RMSNORM"]
            for op, (norm,) in zip(("LINEAR_QKV", "LINEAR"), norms, strict=True):
                if matrix in layer[op][0]:
                    return norm
        return None

    def is_sensitive(self, matrix: Module) -> bool:
        """In int4, these matrices would cost about as much accuracy as all the rest."""
        return matrix in (self.embedding, self.head) or matrix.name.endswith(".v_proj")
