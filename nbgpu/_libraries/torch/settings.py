"""The settings of torch that change results, as plain values that can be read here and set elsewhere."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbgpu import _devices as devices
from nbgpu._environment.settings.adapter import THREAD_STATES, Adapter, Settings, ThreadState, register
from nbgpu._util.libraries import private
from nbgpu._util.torch_internals import is_before

_PER_THREAD = ("grad", "device", "autocast")  # how the names of such settings begin

# Names in `torch._C`, less their "_get_" and "_set_". `torch.backends` wraps these, at ten times the cost.
_SWITCHES = (
    *("float32_matmul_precision", "cudnn_allow_tf32", "cudnn_enabled", "cudnn_benchmark"),
    *("cudnn_deterministic", "mkldnn_enabled", "mkldnn_deterministic", "cublas_allow_fp16_accumulation"),
    *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
    "deterministic_fill_uninitialized_memory",
)
_DEVICE_TYPES = ("cpu", devices.GPU_TYPE)
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
# From torch 2.9 on. Each inherits from one before it, and the older switches above write to them.
_PRECISIONS = (
    *(("generic", "all"), ("cuda", "all"), ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")),
    *(("mkldnn", "all"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")),
)
_SEEN_BY_OLDER_SWITCHES = {" ".join(place) for place in _PRECISIONS} - {"mkldnn conv", "mkldnn rnn"}


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


@functools.cache
def _settings(torch: Any) -> dict[str, _Setting]:
    core, partial = torch._C, functools.partial
    table = {
        "dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
        "grad": _Setting(torch.is_grad_enabled, core._set_grad_enabled),
        "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
        "anomaly": _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "device": _Setting(partial(_default_device, torch), partial(_set_default_device, torch)),
        "deterministic": _Setting(
            lambda: (core._get_deterministic_algorithms(), core._get_deterministic_algorithms_warn_only()),
            lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
        ),
    }
    has_all = not is_before(2, 10)  # so that one which is missing has been renamed
    pairs = [(f"_get_{name}", f"_set_{name}") for name in _SWITCHES]
    pairs += [(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _ATTENTION]
    for getter, setter in pairs:
        if has_all or hasattr(core, getter):
            table[getter] = _Setting(private(core, getter), partial(_spread, private(core, setter)))
    if has_all or hasattr(core, "_get_fp32_precision_getter"):
        get, put = private(core, "_get_fp32_precision_getter"), private(core, "_set_fp32_precision_setter")
        for place in _PRECISIONS:
            table[" ".join(place)] = _Setting(partial(get, *place), partial(put, *place))
    for device in _DEVICE_TYPES:
        for name, get, put in (
            ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
            ("autocast dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            table[f"{name} {device}"] = _Setting(partial(get, device), partial(put, device))
    return table


def _spread(setter: Callable[..., object], value: object) -> None:
    if isinstance(value, tuple):
        setter(*value)
    else:
        setter(value)


def _default_device(torch: Any) -> str:
    # `torch.get_default_device` may make a CUDA context.
    context = torch._GLOBAL_DEVICE_CONTEXT.__dict__.get("device_context")
    return "cpu" if context is None else str(context.device.type)


def _set_default_device(torch: Any, kind: str) -> None:
    is_plain = kind == "cpu" or (kind == devices.GPU_TYPE and not devices.is_available())
    torch.set_default_device(None if is_plain else kind)


def _plain(value: object) -> object:
    """The value, with a dtype as its name, so that a worker need not import torch to receive it."""
    return str(value) if type(value).__name__ == "dtype" else value


def read(torch: Any) -> Settings:
    values = {}
    for name, setting in _settings(torch).items():
        try:
            values[name] = _plain(setting.get())
        except RuntimeError:  # An older switch has no value once a newer one contradicts it.
            continue
    return values


def current() -> Settings:
    """The settings that a worker shares with the notebook: all but the threads. Without torch, none."""
    values = read(torch) if (torch := _imported()) else {}
    values.pop("threads", None)
    return values


def _imported() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "compile") else None  # Another thread may be halfway through its import.


def write(torch: Any, values: Mapping[str, object]) -> None:
    for name, setting in _settings(torch).items():
        if name not in values:
            continue
        with contextlib.suppress(RuntimeError):
            if _plain(setting.get()) == values[name]:
                continue
        value = values[name]
        if isinstance(value, str) and value.startswith("torch."):  # a dtype
            value = getattr(torch, value.removeprefix("torch."))
        setting.set(value)


def _quick_reader(torch: Any) -> Callable[[], object]:
    """A function whose value changes when a setting does. It is called after every item."""
    table, values = _settings(torch), read(torch)
    # The newer precisions are slow to read. Where the older switches can be read, they raise after a change.
    covered = _SEEN_BY_OLDER_SWITCHES if len(values) == len(table) else ()
    unused = [f"autocast dtype {device}" for device in _DEVICE_TYPES if not values[f"autocast {device}"]]
    getters = [table[name].get for name in values if name not in covered and name not in unused]

    def fingerprint() -> object:
        try:
            return [get() for get in getters]
        except RuntimeError:
            return None

    return fingerprint


@register
class Torch(Adapter):
    name = "torch"
    decisive = ("dtype", "autocast cpu", f"autocast {devices.GPU_TYPE}")
    unsent = ("threads",)

    def read(self) -> Settings:
        return read(self.module)

    def write(self, name: str, value: Any) -> None:
        write(self.module, {name: value})

    def watch(self) -> Callable[[], bool]:
        quick_read = _quick_reader(self.module)
        values = quick_read()
        return lambda: quick_read() == values

    def modes(self) -> object:
        core = self.module._C
        stack = map(core._get_function_stack_at, range(core._len_torch_function_stack()))
        devices_or_modes = [getattr(mode, "device", mode) for mode in stack]
        return self.module.is_inference_mode_enabled(), devices_or_modes, core._len_torch_dispatch_stack()


class _TorchsThread(ThreadState):
    _inference: Any = None  # the block that this thread is in

    @staticmethod
    def read() -> Settings:
        if (torch := _imported()) is None:
            return {}
        state = {name: value for name, value in read(torch).items() if name.startswith(_PER_THREAD)}
        gpu = devices.current_gpu() if devices.started() else None
        return {**state, "inference": torch.is_inference_mode_enabled(), "gpu": gpu}

    def write(self, changed: Settings) -> None:
        torch = sys.modules["torch"]
        if changed.get("inference"):
            self._inference = torch.inference_mode()
            self._inference.__enter__()
        elif "inference" in changed and self._inference is not None:
            self._inference.__exit__(None, None, None)
        write(torch, changed)
        # Choosing a GPU starts CUDA on it, even if it is the one that the thread has anyway.
        gpu = changed.get("gpu")
        if isinstance(gpu, int) and gpu != devices.current_gpu():
            devices.select(gpu)


THREAD_STATES.append(_TorchsThread)
