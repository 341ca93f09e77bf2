"""What the search for patches knows of particular libraries. Their files in `_libraries` add the rows."""

import re
from collections.abc import Callable, Iterable, Mapping, Set

from nbgpu._environment.modules.places import Place

UBIQUITOUS: set[str] = set()
"""Packages with which so many others register something, that this shows no need to import those."""

SETTINGS = [r"warnings\.filters", r"logging.*\.level"]
"""Patterns for the labels of places that `_environment.settings` sends, since an item may change them."""

PATCHES_ON_REQUEST: dict[str, str] = {}
"""Each key is a package that patches the classes of its value when a cell asks, as `tqdm.pandas()` does."""

ONLY_REGISTRIES: dict[str, str] = {}
"""For a package whose other dicts fill by themselves, the one module whose dicts are registries."""

FURTHER_PLACES: dict[str, Callable[[Set[str]], Iterable[Place]]] = {}
"""By package: from the names of its registering functions that cells have called, the places that those
write to and that the search cannot find."""

SELF_REGISTERING: dict[str, Callable[[], Mapping[str, object]]] = {}
"""By package: the notebook's objects that register themselves with it as they are unpickled, by label.
It is asked once a cell has called any of the package's registering functions."""

LOOKUP_ERRORS: dict[re.Pattern[str], Callable[[re.Match[str]], str | None]] = {}
"""For the type and text of a library's error about an unknown name: that name, if this process has it."""
