"""Spares a map the items that have a value already: in earlier results, or in a checkpoint."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from nbgpu._calls.call import Request
from nbgpu._calls.inputs import Input
from nbgpu._calls.options import Options
from nbgpu._calls.prepare import Uses
from nbgpu._calls.results import Missing, Rerun, ResultList
from nbgpu._calls.sources import Sources
from nbgpu._capture.work import Work
from nbgpu._environment.modules import history
from nbgpu._environment.patches import patches
from nbgpu._environment.seeds import Seed
from nbgpu._environment.settings import notebook_settings
from nbgpu._transfer.result_placement import ResultPlacement
from nbgpu._util.errors import Error, OptionError

if TYPE_CHECKING:
    from nbgpu._checkpoint import Checkpoint


def open_checkpoint(
    path: str | os.PathLike[str], work: Work, uses: Uses, seed: Seed | None, options: Options
) -> "Checkpoint":
    """Open a checkpoint's folder for this work, with the recipe and the details of what it reads."""
    # Most calls need not pay for this import.
    from nbgpu._checkpoint import Checkpoint, details, recipe, with_surroundings

    variables, steps = {**uses.for_lasting, **uses.variables}, [step.details for step in uses.steps]
    found = details(work.body, work.function, variables, steps)
    return Checkpoint(
        path,
        recipe(work.body, work.function, uses.variables),
        seed,
        seed_given=options["seed"] is not None,
        resume=options["resume"],
        details=with_surroundings(
            found, notebook_settings.decisive(), patches.notebooks.values(history.notebooks)
        ),
        undefined=uses.undefined,
    )


class Saver:
    """Fills the results from a checkpoint, and the checkpoint from the results."""

    def __init__(
        self,
        request: Request,
        uses: Uses,
        results: ResultList,
        placement: ResultPlacement,
    ) -> None:
        options = request.options
        self.folder = open_checkpoint(options["checkpoint"] or "", request.work, uses, results._seed, options)
        self._keys = self.folder.keys(results._items or [])
        results._seed = self.folder.seed
        self._placement, self._is_marked = placement, self.folder.is_on_host
        if self._is_marked:
            placement.stay_on_host()
        saved = self.folder.load(self._keys, device=placement.chosen_device, has_room=placement.claim)
        self.reused = len(saved)
        unsaved = results._values().keys() - saved.keys()
        for index in sorted(unsaved and unsaved - results._edited()):
            self.save(index, results[index])
        older = self.folder.from_earlier_recipes() if saved else set()
        for index in results._lacking():
            if index in saved:
                results._put(index, saved[index], None, None)
                if self._keys[index] in older:
                    results._tracker.made_by[index] = None
        item_files = self.folder.item_files(self._keys)
        for index, value in enumerate(results):
            item_files.attach(results._tracker, index, is_finished=type(value) is not Missing)

    def save(self, index: int, value: object) -> None:
        if self._placement.has_diverted and not self._is_marked:
            self.folder.mark_on_host()
            self._is_marked = True
        self.folder.save(self._keys[index], value)


def latest_run(named: object, namespace: dict[str, Any], name: str | None) -> object:
    """What `name` holds, or else the later run that has not taken its place."""
    rerun = named._rerun if isinstance(named, ResultList) else None
    return rerun.results if rerun and rerun.namespace is namespace and rerun.name == name else named


def supersede(named: object, later: ResultList, namespace: dict[str, Any], name: str) -> None:
    """Note that a cell runs anew. However early that fails, what it gave before is not to be resumed."""
    if isinstance(named, ResultList):
        named._rerun = Rerun(later, namespace, name)


def input_for(
    make_items: Callable[[], Iterable[Any]], sources: Sources, results: ResultList, earlier: object
) -> Input:
    """The input of a cell's `results`. What the `earlier` run has taken from the same sources comes first."""
    taken = earlier._sources if isinstance(earlier, ResultList) else None
    items = None
    # A heading such as `list(rows)` must not be evaluated again, as it would take further items at once.
    if taken is None or taken.found or not sources.go_on_from(taken):
        items = Input(make_items())
        sources.search(items.iterator, is_live=items.is_live)
        results._sources = sources
        if taken is None or not sources.go_on_from(taken):
            return items
    assert isinstance(earlier, ResultList)
    if earlier._yielded is not None and not earlier._is_being_filled():
        earlier._yielded.read_the_rest(earlier._grow)
        earlier._yielded.settle()
        taken.close()
    is_cut_short = earlier._yielded is not None and earlier._yielded.is_cut_short
    if is_cut_short and items is not None and not any(each.is_stream for each in taken.all):
        return items
    results._sources = taken
    if is_cut_short:
        raise taken.refusal("it raised or was stopped as it made one")
    if not earlier._items:
        raise taken.refusal("the latest run has none of them")
    return Input(earlier._items)


def note_sources(results: ResultList) -> None:
    """Note where a run has left the sources of its input, if it has any."""
    if (sources := results._sources) is not None:
        sources.observe()
        sources.close()
        results._sources = sources if sources.all else None


def no_items_left() -> Error:
    return Error(
        "The loop cannot be resumed: its input had items in the earlier run, and has none now. "
        "Make that anew, and then resume."
    )


def take_over(results: ResultList, earlier: object) -> list[str]:
    """Fill `results` from `earlier` ones, for `--resume`. Gives the notices to show.

    A value is reused only for an item that is equal to its own, as that was when it ran.
    """
    from nbgpu._checkpoint.keys import keys_of  # Most calls need not pay for this import.

    if not isinstance(earlier, ResultList):
        raise OptionError(
            f"--resume needs the Results of an earlier run, but the name holds a {type(earlier).__name__}."
        )
    earlier._check("resume")
    if earlier._is_being_filled() or earlier._items is None:
        raise OptionError(
            "--resume cannot use Results that are still being filled, or have lost their items."
        )
    if len(earlier) and not len(results) and (earlier._sources is not None or earlier._lacking()):
        raise no_items_left()
    finished = earlier._values()
    edited = earlier._edited() & finished.keys() if finished else set()
    places = {key: place for place, key in enumerate(keys_of(earlier._items)[0]) if place not in edited}
    for index, key in enumerate(keys_of(results._items or [])[0]):
        if (place := places.get(key)) is None:
            continue
        results._tracker.adopt(index, earlier._tracker, place, has_value=place in finished)
        if place in finished:
            results._put(index, earlier[place], earlier._workers[place], earlier._seconds[place])
    results._seed, results._is_on_host = earlier._seed, earlier._is_on_host and bool(results._values())
    if not edited:
        return []
    count = f"item {min(edited)}" + (f" and {len(edited) - 1:,} more" if len(edited) > 1 else "")
    return [f"no result is reused for what was edited after it ran: {count}."]
