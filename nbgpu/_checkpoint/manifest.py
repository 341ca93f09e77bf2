"""The file that says what a checkpoint's results were computed with."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from nbgpu._checkpoint.files import patiently, writing
from nbgpu._checkpoint.recipes import Recipe
from nbgpu._errors import Error

NAME = "nbgpu-checkpoint.json"
FORMAT = 1
RESULTS_FOLDER = re.compile(r"results-[0-9a-f]{12}")

Seed = dict[str, int] | None


class Damaged(Exception):
    """The file is there, and makes no sense."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    seed: Seed
    recipe: Recipe
    item_classes: Recipe
    results: list[str]
    """The folders whose results count. New results go in the last."""


def read_manifest(folder: Path) -> Manifest | None:
    try:
        content = patiently((folder / NAME).read_bytes)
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
        return Manifest(seed, _recipe(fields["recipe"]), _recipe(fields["item_classes"]), results)
    except (ValueError, KeyError, TypeError):
        raise Damaged from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with writing(folder / NAME) as file:
        file.write(json.dumps({"format": FORMAT, **dataclasses.asdict(manifest)}, indent=1).encode() + b"\n")


def _recipe(fields: Any) -> Recipe:
    return Recipe(_mapping(fields["code"], str), _mapping(fields["values"], str))


def _mapping(fields: object, kind: type) -> dict[str, Any]:
    if not isinstance(fields, dict) or not all(isinstance(value, kind) for value in fields.values()):
        raise Damaged
    return fields
