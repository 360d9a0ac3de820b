"""onnxruntime's options and providers, so that code which sets them keeps working.

A hint tunes onnxruntime's own speed, memory or logs, and is accepted. Any other option that uopc
does not act on gives a warning.
"""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from uopc import settings
from uopc.errors import DeviceError
from uopc.runtime.devices import MEMORY
from uopc.util.warn import suggestion, warn

_DEVICES = {"CUDAExecutionProvider": "CUDA", "CPUExecutionProvider": "CPU"}
_LOG_HINTS = ("log_severity_level", "log_verbosity_level", "logid")
_SESSION_HINTS = (
    *_LOG_HINTS, "enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse",
    "execution_mode", "execution_order", "graph_optimization_level", "inter_op_num_threads",
    "profile_file_prefix", "use_deterministic_compute", "use_per_session_threads",
)  # fmt: skip
_ENTRY_HINTS = (
    "optimization.disable_specified_optimizers", "optimization.enable_gelu_approximation",
    "session.disable_aot_function_inlining", "session.disable_double_qdq_remover",
    "session.disable_prepacking", "session.disable_quant_qdq", "session.dynamic_block_base",
    "session.enable_quant_qdq_cleanup", "session.force_spinning_stop",
    "session.inter_op.allow_spinning", "session.intra_op.allow_spinning",
    "session.qdqisint8allowed", "session.use_device_allocator_for_initializers",
    "session.use_env_allocators", "session.x64quantprecision",
)  # fmt: skip
_PROVIDER_HINTS = (
    "arena_extend_strategy", "cudnn_conv1d_pad_to_nc1d", "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace", "do_copy_in_default_stream", "prefer_nhwc", "use_arena",
)  # fmt: skip
KEYWORD_HINTS = ("disabled_optimizers", "enable_fallback")  # InferenceSession's arguments.


def warn_unless_among(what: str, names: Collection[str], known: Collection[str] = ()) -> None:
    for name in names:
        if name not in known:
            warn(f"uopc ignores the {what} {name!r}{suggestion(str(name), known)}")


def _check_attribute(
    what: str, name: str, value: Any, accepted: Collection[str], switches: Collection[str]
) -> None:
    """Warns of unknown options, and of `switches` that are on: uopc lacks those features."""
    if name not in switches:
        warn_unless_among(what, [name], [*accepted, *switches])
    elif value:
        warn(f"uopc ignores the {what} {name}={value!r}")


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """`intra_op_num_threads` is the setting THREADS. The other fields are hints."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = -1
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __setattr__(self, name: str, value: Any) -> None:
        accepted = "intra_op_num_threads", "_entries", *_SESSION_HINTS
        switches = "enable_profiling", "optimized_model_filepath"
        _check_attribute("session option", name, value, accepted, switches)
        super().__setattr__(name, value)

    def add_session_config_entry(self, key: str, value: str) -> None:
        warn_unless_among("session config entry", [key], _ENTRY_HINTS)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


class RunOptions:
    """onnxruntime's options for one run. They may be set, and have no effect."""

    def __setattr__(self, name: str, value: Any) -> None:
        accepted = "only_execute_path_to_fetches", *_LOG_HINTS
        _check_attribute("run option", name, value, accepted, ["terminate"])
        super().__setattr__(name, value)


def get_available_providers() -> list[str]:
    return [provider for provider, device in _DEVICES.items() if _is_available(device)]


def _is_available(device: str) -> bool:
    try:
        MEMORY[device](1)
    except DeviceError:
        return False
    return True


def device_for(providers: Sequence[Any] | None, provider_options: Any = None) -> str:
    """A provider is a name, or a name and its options. `provider_options` lists further ones."""
    providers = [providers] if isinstance(providers, str) else list(providers or ())
    listed = [provider_options] if isinstance(provider_options, Mapping) else provider_options or ()
    for options in [*listed, *[p[1] for p in providers if not isinstance(p, str) and p[1:]]]:
        warn_unless_among("provider option", options or {}, ["device_id", *_PROVIDER_HINTS])
        if options and str(number := options.get("device_id", 0)) != "0":
            why = "a process uses one GPU, which CUDA_VISIBLE_DEVICES picks"
            warn(f"uopc ignores device_id={number}: {why}")
    for provider in providers:
        name = provider if isinstance(provider, str) else provider[0]
        if name in _DEVICES and _is_available(_DEVICES[name]):
            return _DEVICES[name]
        warn(f"the provider {name!r} is not available")
    return settings.current().dev


def providers_for(device: str) -> list[str]:
    return [provider for provider, runs_on in _DEVICES.items() if runs_on in (device, "CPU")]
