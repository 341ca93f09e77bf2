"""What torch.compile and torch.jit return. It is compiled again where it arrives."""

import functools
import io
import sys
import warnings
from types import FunctionType
from typing import Any

from nbgpu import _devices as devices
from nbgpu._objects.kinds import KINDS, MACHINERY, Kind
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.definitions import COMPILERS, Compiler
from nbgpu._transfer.pickling.pickler import (
    SEND,
    STORE,
    Pickler,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.libraries import private

_SCRIPTS = "ScriptFunction RecursiveScriptModule TopLevelTracedModule"
_ORIGINAL = "_torchdynamo_orig_callable"


def _original(function: FunctionType) -> object:
    """The user's function inside what torch.compile has made. For another of its functions, None."""
    is_compiled = hasattr(function, "get_compiler_config")
    return private(function, _ORIGINAL) if is_compiled else getattr(function, _ORIGINAL, None)


def _reduce_compiled_function(function: FunctionType) -> Any:
    original = _original(function)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if original is None or "self" not in cells:
        return NotImplemented
    return _compile, (original, _compile_options(cells["self"].cell_contents))


@reduces("torch", "OptimizedModule", SEND)
def _reduce_compiled_module(serializer: Serializer, module: Any) -> Any:
    return _compile, (module._orig_mod, _compile_options(module.dynamo_ctx))


def _compile_options(context: Any) -> dict[str, Any] | None:
    """Recover the arguments of `compile`, which torch keeps only in the layers that it built from them."""
    if not context.callback:
        return None  # torch.compiler.disable
    layers = [context.callback]
    for layer in layers:
        inner = vars(layer).get("_torchdynamo_orig_backend") or vars(layer).get(_ORIGINAL)
        layers += [inner] if inner else []
    names = [type(layer).__name__ for layer in layers]
    fullgraph = getattr(context, "fullgraph", "ConvertFrame" not in names)
    options = {"fullgraph": fullgraph, "dynamic": private(context, "_dynamic")}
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


@reduces("torch", "ScriptFunction ScriptModule", STORE)
def _reduce_stored_script(pickler: Pickler, script: Any) -> Any:
    import torch

    tensors = script.state_dict().values() if isinstance(script, torch.nn.Module) else ()
    gpu = next((each.device for each in tensors if each.device.type != "cpu"), None)
    return torch.jit.load, (io.BytesIO(script.save_to_buffer()), gpu)


@reduces("torch", _SCRIPTS, SEND)
def _reduce_script(serializer: Serializer, script: Any) -> Any:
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
    if data in buffers.reusable:
        return buffers.reusable[data]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user has already been told that TorchScript is deprecated.
        script = torch.jit.load(io.BytesIO(data), where)  # type: ignore[no-untyped-call]
    if not is_module:  # A function has no state, so all items may share what it has optimised.
        buffers.reusable[data] = script
    return script


COMPILERS["torch"] = Compiler("torch._dynamo", _original, _reduce_compiled_function)
MACHINERY.extend(["torch._dynamo", "torch._inductor"])  # Their caches and counters change no result.
KINDS.add("torch", "OptimizedModule", Kind.VISIBLE)
KINDS.add("torch", "ScriptFunction", Kind.INERT)
