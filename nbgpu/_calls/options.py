"""The options of a call. Each is declared here alone: its type, default, check and form in a magic."""

import dataclasses
import difflib
import math
import numbers
import operator
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, TypeVar, cast, get_type_hints

from nbgpu._util import is_whole
from nbgpu._util.errors import OptionError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Option:
    """One option of a magic or of a function. Both converters raise ValueError or TypeError."""

    names: tuple[str, ...]  # in a magic's line
    wants: str = ""  # what its value must be, in words; a flag has none
    parse: Callable[[Any], object] | None = None  # converts a magic's text, or what a `{expr}` gave
    accept: Callable[[Any], object] = lambda value: value  # converts a keyword argument
    default: object = False
    choices: tuple[str, ...] = ()  # words that stand for themselves
    key: str = ""  # its keyword in Python


def whole_number(value: Any, least: int = 0) -> int:
    number = int(value) if isinstance(value, str) else operator.index(value)
    return _unless(isinstance(value, bool) or number < least, number)


def text(value: Any) -> str:
    path: str = os.fspath(value)
    return _unless(not isinstance(path, str) or not path or "\0" in path, path)


def _unless(is_wrong: object, value: T) -> T:
    if is_wrong:
        raise ValueError
    return value


def _integer(value: Any) -> int:
    return operator.index(_unless(not is_whole(value), value))


def _parse_seconds(value: Any) -> float:
    return _unless(not 0 < float(value) < math.inf, float(value))


def _seconds(value: Any) -> object:
    return _unless(not isinstance(value, numbers.Real) or isinstance(value, bool) or not value > 0, value)  # type: ignore[operator]


def _parse_folder(value: object) -> str:
    return os.path.expanduser(text(str(value) if isinstance(value, int) else value))


def _folder(value: object) -> object:
    return _unless(not (isinstance(value, str | os.PathLike) and value), value)


def _device_type(value: object) -> str:
    return _unless(str(value) not in ("cpu", "cuda"), str(value))  # It may be a torch.device.


def variable_names(value: Any) -> tuple[str, ...]:
    given = (
        value.split(",")
        if isinstance(value, str)
        else _unless(not isinstance(value, list | tuple | set), value)
    )
    names = [name.strip() if isinstance(name, str) else "" for name in given]
    return _unless(not all(map(str.isidentifier, names)), tuple(dict.fromkeys(names)))


class ItemOptions(TypedDict, total=False):
    """The options of every call that runs items."""

    keep_going: Annotated[bool, Option(("--keep-going",))]
    retries: Annotated[
        int,
        Option(
            ("--retries",), "a whole number, 0 or more", whole_number, lambda n: whole_number(_integer(n)), 0
        ),
    ]
    timeout: Annotated[
        float | None, Option(("--timeout",), "a number of seconds above 0", _parse_seconds, _seconds, None)
    ]
    to: Annotated[
        Literal["cpu", "cuda"] | None,
        Option(("--to",), "cpu or cuda", _device_type, _device_type, None, ("cpu", "cuda")),
    ]
    seed: Annotated[
        int | Literal["off"] | None,
        Option(("--seed",), "a whole number, 0 or more, or off", whole_number, _integer, None, ("off",)),
    ]
    share: Annotated[
        Sequence[str] | None,
        Option(("--share",), "the names of notebook variables", variable_names, variable_names, None),
    ]
    isolate: Annotated[bool, Option(("--isolate",))]
    quiet: Annotated[bool, Option(("-q", "--quiet"))]


class MapOptions(ItemOptions, total=False):
    """The options of a call that collects its values in `Results`."""

    resume: Annotated[bool, Option(("--resume",))]
    checkpoint: Annotated[
        str | os.PathLike[str] | None, Option(("--checkpoint",), "a folder", _parse_folder, _folder, None)
    ]


class Options(MapOptions, total=False):
    """All options. `background` stands apart, as it changes the type that a map returns."""

    background: Annotated[bool, Option(("--background",))]


OPTIONS: dict[str, Option] = {
    key: dataclasses.replace(hint.__metadata__[0], key=key)
    for key, hint in get_type_hints(Options, include_extras=True).items()
}
DEFAULTS = cast(Options, {key: option.default for key, option in OPTIONS.items()})
_OTHER_NAMES = {  # what other tools call an option
    "processes": "n workers num_workers n_workers max_workers jobs n_jobs njobs num_proc nproc nprocs np",
    "gpus": "gpu devices gpu_id gpu_ids device_ids num_gpus n_gpus ngpus",
    "per_gpu": "workers_per_gpu",
    "device": "cpu cuda",
    "out": "o output outputs result results into as",
    "quiet": "q silent verbose progress no_progress",
    "keep_going": "continue continue_on_error ignore_errors skip_errors return_exceptions",
    "retries": "retry max_retries",
    "timeout": "time_limit",
    "seed": "random_seed random_state",
    "checkpoint": "cache cache_dir checkpoint_dir save",
    "background": "bg async detach",
}
_USUAL_KEYS = {name: key for key, names in _OTHER_NAMES.items() for name in names.split()}
_POOL_KEYS = ("processes", "gpus", "per_gpu", "gpus_per_worker", "env", "ray")


def usual_key(name: str) -> str:
    """nbgpu's keyword for what a user has called `name`, such as "processes" for "n-jobs"."""
    key = name.lower().replace("-", "_")
    return _USUAL_KEYS.get(key, key)


def with_defaults(*layers: Mapping[str, object], **more: object) -> Options:
    """Fill in the options that are not given. Those that are have been checked, and later ones win."""
    return cast(Options, {key: value for layer in (DEFAULTS, *layers, more) for key, value in layer.items()})


def anchored(options: Options) -> Options:
    """The same with an absolute checkpoint folder, which stays put when the working directory changes."""
    if (folder := options["checkpoint"]) is None:
        return options
    return with_defaults(options, checkpoint=os.path.abspath(os.path.expanduser(folder)))


def checked(given: Mapping[str, object], where: str = "nbgpu.map", allowed: type = Options) -> Options:
    """Check the keyword arguments of the function `where`, and fill in the defaults."""
    options = with_defaults({key: _accepted(key, value, where, allowed) for key, value in given.items()})
    if options["resume"] and options["checkpoint"] is None:  # Only a magic has a name for earlier results.
        raise OptionError("resume=True needs a checkpoint. To fill in earlier Results, call their .retry().")
    return options


def _accepted(key: str, value: object, where: str, allowed: type) -> object:
    if key not in allowed.__annotations__:
        raise OptionError(f"{where} has no option {key!r}. {_advice(key, allowed)}")
    option = OPTIONS[key]
    if value is option.default or (isinstance(value, str) and value in option.choices):
        return value
    try:
        return option.accept(value)
    except (TypeError, ValueError):
        wants = " ".join(repr(word) if word in option.choices else word for word in option.wants.split())
        raise OptionError(f"{key} must be {wants}, not {reprlib.repr(value)}.") from None


def _advice(name: str, allowed: type) -> str:
    key = usual_key(name)
    if key in _POOL_KEYS:
        return f"Choose the workers with %gpu_pool or nbgpu.Pool({key}=...)."
    if key == "device":
        return (
            "To bring the results to the CPU, pass to='cpu'. To choose where the code runs, use "
            "%gpu_pool --gpus or nbgpu.Pool(gpus=...)."
        )
    if key == "out":
        return "The call returns its results: assign them to a name."
    if key == "chunksize":
        return "Leave it out: batches size themselves."
    if not (close := difflib.get_close_matches(key, OPTIONS, n=1)):
        return f"It has: {', '.join(allowed.__annotations__)}."
    return f"Did you mean {close[0]!r}?" if close[0] in allowed.__annotations__ else "Use nbgpu.map for that."
