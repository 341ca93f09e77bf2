"""What torch.compile, torch.jit and triton.jit return. It is compiled again where it arrives."""

import functools
import io
import sys
import warnings
from types import FunctionType
from typing import Any

from nbgpu import _devices as devices
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.gpu_numbers import renumbered_attributes, with_attributes
from nbgpu._transfer.pickling.pickler import BasePickler
from nbgpu._transfer.pickling.torch_objects import reduce_parametrized

_TRITON_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def reduce_compiled_function(function: FunctionType) -> Any:
    """Reduce what torch.compile made, or give None, also for a decorator that copied its attributes."""
    if not str(function.__globals__.get("__name__")).startswith("torch._dynamo"):
        return None
    original = getattr(function, "_torchdynamo_orig_callable", None)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if original is None or "self" not in cells:
        return None
    return _compile, (original, _compile_options(cells["self"].cell_contents))


def reduce_compiled_module(serializer: BasePickler, module: Any) -> Any:
    return _compile, (module._orig_mod, _compile_options(module.dynamo_ctx))


def reduce_module(serializer: BasePickler, module: Any) -> Any:
    """Reduce a module with its parametrizations, its GPUs' numbers, and what `module.compile()` did."""
    changes = renumbered_attributes(module)
    if (compiled := vars(module).get("_compiled_call_impl")) is not None:  # torch drops it
        changes["_compiled_call_impl"] = compiled
    return with_attributes(module, changes, reduce_parametrized(module))


def _compile_options(context: Any) -> dict[str, Any] | None:
    """Recover the arguments of `compile`, which torch keeps only in the layers that it built from them."""
    if not context.callback:
        return None  # torch.compiler.disable
    layers = [context.callback]
    for layer in layers:
        inner = vars(layer).get("_torchdynamo_orig_backend") or vars(layer).get("_torchdynamo_orig_callable")
        layers += [inner] if inner else []
    names = [type(layer).__name__ for layer in layers]
    fullgraph = getattr(context, "fullgraph", "ConvertFrame" not in names)
    options = {"fullgraph": fullgraph, "dynamic": getattr(context, "_dynamic", None)}
    backend = layers[-1]
    if names[-1] == "_TorchCompileInductorWrapper":
        return {**options, "options": dict(backend.config) or None}
    if names[-1] == "_TorchCompileWrapper":
        list_backends = sys.modules["torch"].compiler.list_backends
        name = backend.compiler_name
        is_named = isinstance(name, str) and name in list_backends(exclude_tags=())
        return {**options, "backend": name if is_named else backend.compiler_fn, **backend.kwargs}
    return {**options, "backend": backend}


def _compile(original: Any, options: dict[str, Any] | None) -> Any:
    import torch

    return torch.compiler.disable(original) if options is None else torch.compile(original, **options)  # type: ignore[no-untyped-call]


def reduce_script(serializer: BasePickler, script: Any) -> Any:
    import torch

    is_module = isinstance(script, torch.nn.Module)
    # They go by themselves as well, to stay the very tensors that an optimizer holds.
    lists = (script.named_parameters, script.named_buffers) if is_module else ()
    tensors = {path: tensor for named in lists for path, tensor in named(remove_duplicate=False)}
    gpu = next((each.device for each in tensors.values() if each.device.type == devices.GPU_TYPE), None)
    serializer.on_gpu |= gpu is not None
    return _load_script, (script.save_to_buffer(), gpu, is_module), tensors, None, None, _bind_tensors


def _bind_tensors(script: Any, tensors: dict[str, Any]) -> None:
    for path, tensor in tensors.items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, script), name, tensor)


def _load_script(data: bytes, where: Any, is_module: bool) -> Any:
    import torch

    buffers = deserializer.current().buffers
    if data in buffers.kept:
        return buffers.kept[data]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user has already been told that TorchScript is deprecated.
        script = torch.jit.load(io.BytesIO(data), where)  # type: ignore[no-untyped-call]
    if not is_module:  # A function has no state, so all items may share what it has optimised.
        buffers.kept[data] = script
    return script


def reduce_triton_kernel(serializer: BasePickler, kernel: Any) -> Any:
    options = {name: getattr(kernel, name) for name in _TRITON_OPTIONS if hasattr(kernel, name)}
    return _triton_kernel, (type(kernel), kernel.fn, options)


def _triton_kernel(kind: Any, function: FunctionType, options: dict[str, Any]) -> Any:
    kept = deserializer.current().buffers.kept
    if function.__code__ not in kept:  # All items share one, which holds the binaries.
        kept[function.__code__] = kind(function, **options)
    return kept[function.__code__]
