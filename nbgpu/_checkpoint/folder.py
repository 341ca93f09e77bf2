"""A checkpoint folder as one call uses it, and the manifest that says what computed its results."""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

from nbgpu import _devices as devices
from nbgpu._checkpoint.details import Details
from nbgpu._checkpoint.files import make_folder, retrying, writing
from nbgpu._checkpoint.item_files import ItemFiles
from nbgpu._checkpoint.keys import keys_of
from nbgpu._checkpoint.pickles import Definitions, Target, read_result, write_result
from nbgpu._checkpoint.recipes import Recipe, changes, recipe_of_classes
from nbgpu._util.errors import Error, type_and_text, warn

NAME = "nbgpu-checkpoint.json"
FORMAT = 1
RESULTS_FOLDER = re.compile(r"results-[0-9a-f]{12}")

Seed = dict[str, int] | None
_MAX_CHANGES_SHOWN = 6
_ON_HOST = "on-host"
_RESUME = "--resume (resume=True)"


class Damaged(Exception):
    """The manifest exists, but cannot be understood."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What has computed the results in a folder."""

    seed: Seed
    recipe: Recipe
    item_classes: Recipe
    results: list[str]
    """The folders whose results count. New results go in the last."""
    details: Details | None = None
    """The first release wrote none."""


def read_manifest(folder: Path) -> Manifest | None:
    try:
        content = retrying((folder / NAME).read_bytes)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        fields = json.loads(content)
        if fields["format"] > FORMAT:
            raise Error(
                f"The checkpoint in {folder} has format {fields['format']}, and this version of nbgpu reads "
                f"format {FORMAT}. Upgrade nbgpu, or choose another folder."
            )
        seed = None if fields["seed"] is None else _mapping(fields["seed"], int)
        results = list(fields["results"])
        if not results or not all(map(RESULTS_FOLDER.fullmatch, results)):
            raise Damaged
        more = fields.get("details")
        details = more and Details(*(_mapping(more[part], str) for part in ("code", "values", "state")))
        return Manifest(seed, _recipe(fields["recipe"]), _recipe(fields["item_classes"]), results, details)
    except (ValueError, KeyError, TypeError):
        raise Damaged from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = dataclasses.asdict(manifest)
    del fields["recipe"]["as_released"], fields["item_classes"]["as_released"]
    with writing(folder / NAME) as file:
        file.write(json.dumps({"format": FORMAT, **fields}, indent=1).encode() + b"\n")


def _recipe(fields: Any) -> Recipe:
    return Recipe(_mapping(fields["code"], str), _mapping(fields["values"], str))


def _mapping(fields: object, kind: type) -> dict[str, Any]:
    if not isinstance(fields, dict) or not all(isinstance(value, kind) for value in fields.values()):
        raise Damaged
    return fields


class _NoRoom(Exception):
    """The GPU has no room for the saved results, so they must go to the host."""


class Checkpoint:
    """A checkpoint folder, as one call uses it.

    Making one opens or creates the folder. It raises `Error` if the results there are of another call, unless
    `resume` accepts that. `undefined` are the names that the call reads, and the notebook lacks.

    There is no lock. Each recipe writes to a subfolder of its own, so when two calls race to create the
    manifest, the loser's results cannot pass for the winner's.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        recipe: Recipe,
        seed: Seed,
        *,
        seed_given: bool,
        resume: bool,
        details: Details | None = None,
        undefined: Set[str] = frozenset(),
    ) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(folder)))
        self._resume = resume
        self._definitions = Definitions(self.path / "definitions")
        more = [details.code, details.values] if details else []
        parts = [recipe.code, recipe.values, seed if seed_given else "drawn", *more]
        identity = json.dumps(parts, sort_keys=True)
        results = f"results-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
        wanted = Manifest(seed, recipe, Recipe({}, {}), [results], details)
        with self.explaining("cannot be written"):
            stored = self._read(wanted)
            if stored is None:
                make_folder(self.path)
                # Syncing takes long enough for another call to get in first.
                if (stored := self._read(wanted)) is None:
                    write_manifest(self.path, wanted)
                    stored = self._read(wanted) or wanted
            self._manifest = stored
            self._check_defined(stored.recipe, undefined)
            self._update(self._reconcile(stored, wanted, seed_given))
            make_folder(self.path / self._manifest.results[-1])

    @property
    def seed(self) -> Seed:
        """The seed to run with: the stored one, unless one was given."""
        return self._manifest.seed

    def keys(self, items: Sequence[object]) -> list[str]:
        """A key for each item. Raises `Error` if the notebook class of an item changed, unless `resume`."""
        keys, classes = keys_of(items, lambda: {name.removesuffix(".pkl") for name in self.files()})
        old, new = self._manifest.item_classes, recipe_of_classes(classes)
        self._refuse(changes(old, new, only_shared=True))
        merged = Recipe({**old.code, **new.code}, {**old.values, **new.values})
        with self.explaining("cannot be written"):
            self._update(dataclasses.replace(self._manifest, item_classes=merged))
        return keys

    def load(
        self,
        keys: Sequence[str],
        *,
        device: int | None,
        has_room: Callable[[int], bool] = lambda size: True,
        files: dict[str, Path] | None = None,
    ) -> dict[int, object]:
        """The saved results, by their position in `keys`. CUDA tensors land on `device`, or on the host.

        `has_room` is asked about the bytes of each CUDA tensor. If it refuses one, all go to the host.
        `files` is an earlier listing, for a caller who loads one result at a time.
        """

        def claim(size: int) -> None:
            if not has_room(size):
                raise _NoRoom

        with self.explaining("cannot be read"):
            files = self.files() if files is None else files
        with contextlib.suppress(_NoRoom):
            return self._load(keys, files, Target(device, claim))
        return self._load(keys, files, Target(None, claim))

    def item_files(self, keys: Sequence[str]) -> ItemFiles:
        return ItemFiles(self.path, keys)

    def from_earlier_recipes(self) -> set[str]:
        """The keys of the results that were kept when the call changed."""
        latest, files = self._manifest.results[-1], self.files() if self._manifest.results[1:] else {}
        return {name.removesuffix(".pkl") for name, path in files.items() if path.parent.name != latest}

    @property
    def is_on_host(self) -> bool:
        """Whether a CUDA result was saved after it had landed on the host."""
        return any((self.path / name / _ON_HOST).exists() for name in self._manifest.results)

    def mark_on_host(self) -> None:
        mark = self.path / self._manifest.results[-1] / _ON_HOST
        with self.explaining("cannot be written"), writing(mark):
            pass

    def save(self, key: str, value: object) -> None:
        """When this returns, the result is on the disk. Any thread may call it."""
        path = self.path / self._manifest.results[-1] / f"{key}.pkl"
        with self.explaining("did not take a result"):
            try:
                write_result(path, value, self._definitions)
            except PermissionError:
                # Windows does not replace a file that another call is reading.
                if not (sys.platform == "win32" and path.exists()):
                    raise
            except OSError:
                raise
            except Exception as error:
                raise Error(
                    f"A result (a {type(value).__name__}) cannot be saved in {self.path}: {error}. "
                    "Return plain data, such as a state_dict() in place of a model."
                ) from None

    def remove(self, key: str) -> None:
        """Take back what `save` has stored."""
        (self.path / self._manifest.results[-1] / f"{key}.pkl").unlink(missing_ok=True)

    def _load(self, keys: Sequence[str], files: dict[str, Path], target: Target) -> dict[int, object]:
        values, problems = {}, []
        for position, key in enumerate(keys):
            if (path := files.get(f"{key}.pkl")) is None:
                continue
            try:
                values[position] = read_result(path, self._definitions, target)
            except _NoRoom:
                raise
            except Exception as error:
                if target.gpu is not None and devices.is_out_of_memory(error):
                    warn(
                        f"The results in {self.path} do not fit on GPU {target.gpu}, so they are on the host."
                    )
                    raise _NoRoom from None
                problems.append(f"item {position} ({type_and_text(error)})")
        if problems:
            count = "1 saved result" if len(problems) == 1 else f"{len(problems)} saved results"
            warn(f"{count} in {self.path} cannot be read, and will run again. The first: {problems[0]}.")
        return values

    def _read(self, wanted: Manifest) -> Manifest | None:
        """The stored manifest, or None for a new folder. With `resume`, a lost one is written anew."""
        try:
            manifest = read_manifest(self.path)
            if manifest is not None or not any(self.path.glob(f"results-{'?' * 12}/*.pkl")):
                return manifest
            if manifest := read_manifest(self.path):  # Another call has just begun.
                return manifest
            problem = "missing"
        except Damaged:
            problem = "damaged"
        if not self._resume:
            raise Error(
                f"{self.path / NAME} is {problem}, so it is unknown what code made the results there. "
                f"Add {_RESUME} to use them all the same, or choose another folder."
            )
        found = sorted(filter(RESULTS_FOLDER.fullmatch, os.listdir(self.path)))
        mended = dataclasses.replace(wanted, results=_then(found, wanted.results[0]))
        write_manifest(self.path, mended)
        return mended

    def _reconcile(self, stored: Manifest, wanted: Manifest, seed_given: bool) -> Manifest:
        """The manifest to go on with. Raises if the call differs from the stored one, unless `resume`."""
        old, new = stored.details or Details(), wanted.details or Details()
        found = changes(stored.recipe, wanted.recipe) or old.changes(new)
        if seed_given and wanted.seed != stored.seed:
            found.append("the seed differs (leave it out to go on with the saved one)")
        self._refuse(found)
        if not found:
            if not self._resume and (paths := old.changed_state(new)):
                warn(
                    f"`{min(paths, key=len)}` has changed since the checkpoint in {self.path} was made. "
                    f"If the results depend on it, choose another folder. Otherwise add {_RESUME} once."
                )
            return (
                dataclasses.replace(stored, details=wanted.details)
                if self._resume or not stored.details
                else stored
            )
        seed = wanted.seed if seed_given else stored.seed
        results = _then(stored.results, wanted.results[0])
        return Manifest(seed, wanted.recipe, stored.item_classes, results, wanted.details)

    def _check_defined(self, stored: Recipe, undefined: Set[str]) -> None:
        """Raise for a name that has not been defined again after a restart.

        The usual error would advise `resume`, which would record a recipe without that name.
        """
        if not self._resume and (names := sorted(undefined & {*stored.code, *stored.values})):
            raise Error(
                f"`{names[0]}` is not defined, but the checkpoint in {self.path} was made with it. "
                "Run the cell that defines it first."
            )

    def _refuse(self, found: list[str]) -> None:
        if not found or self._resume:
            return
        if len(found) > _MAX_CHANGES_SHOWN:
            found = [*found[:_MAX_CHANGES_SHOWN], f"and {len(found) - _MAX_CHANGES_SHOWN} more"]
        listing = "".join(f"  - {change}\n" for change in found)
        raise Error(
            f"The checkpoint in {self.path} was made by a different call:\n{listing}"
            f"Add {_RESUME} to keep its results and run only the rest, or choose another folder."
        )

    def _update(self, manifest: Manifest) -> None:
        if manifest != self._manifest:
            write_manifest(self.path, manifest)
            self._manifest = manifest

    def files(self) -> dict[str, Path]:
        """The saved files, from one listing per folder: on a mounted drive each look is a round trip."""
        files: dict[str, Path] = {}
        for name in self._manifest.results:
            with contextlib.suppress(FileNotFoundError):
                files |= {path.name: path for path in (self.path / name).iterdir()}
        return files

    @contextlib.contextmanager
    def explaining(self, problem: str) -> Iterator[None]:
        """A block in which an `OSError` becomes an error that names the folder, the cause and the fix."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC)):
                cause = "the disk is full. Free some space"
            elif isinstance(error, FileExistsError | NotADirectoryError):
                cause = "a file is in its place. Move that file"
            else:
                cause = f"{error.strerror or error}. Check that its drive is mounted and writable"
            message = f"The checkpoint folder {self.path} {problem}: {cause}, or choose another folder."
            raise Error(message) from None


def _then(names: list[str], last: str) -> list[str]:
    return [*(name for name in names if name != last), last]
