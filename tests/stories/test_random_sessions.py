"""Whatever is edited, run, stopped, resumed or restarted, in any order, each value is the notebook's."""

import itertools
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.stories.examples import few_and_many
from tests.stories.marks import worker_pids

pytestmark = [pytest.mark.local, pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")]

# A file says which item is to go wrong, since a variable would be part of a checkpoint's recipe.
SCORE = """
def score(config):
    for trouble in ("fail", "crash", "stop"):
        if count(f"{{trouble}}-{{config['n']}}"):
            mark(trouble)
            1 / 0 if trouble == "fail" else os._exit(1) if trouble == "crash" else time.sleep(600)
    return config["n"], {version}, weight
"""
ERRORS = {None: None, "fail": "ZeroDivisionError", "crash": "WorkerDied", "stop": "KeyboardInterrupt"}
ITEMS = 3

troubles = st.sampled_from([None, None, "fail", "crash", "stop"])
places = st.integers(0, ITEMS - 1)
small = st.integers(1, 3)


class Session(RuleBasedStateMachine):
    """A value is an item's number, the version of the code, and what the setup cells had made."""

    def __init__(self, notebook, marks, folder):
        super().__init__()
        self.notebook, self.marks, self.folder = notebook, marks, folder
        self.numbers, self.unused = list(range(ITEMS)), itertools.count(ITEMS)
        self.latest = None  # by place, the finished values of the cell's latest run
        self.is_saving = False  # whether that run has the checkpoint
        self.saved, self.recipe = {}, None
        notebook.run(f"globals().pop('r', None)\nconfigs = [dict(n=n) for n in range({ITEMS})]")
        self.edit_code(1)
        self.edit_first_setup_cell(1)
        self.edit_second_setup_cell(1)
        self.restart()

    @rule(version=small)
    def edit_code(self, version):
        self.version = version
        self.notebook.run(SCORE.format(version=version))

    @rule(place=places)
    def edit_an_item(self, place):
        self.numbers[place] = next(self.unused)
        self.notebook.run(f"configs[{place}]['n'] = {self.numbers[place]}")

    @rule(scale=small)
    def edit_first_setup_cell(self, scale):
        self.scale = scale
        self.notebook.run(f"%%gpu_setup\nscale = {scale}", cell_id="first")

    @rule(offset=small)
    def edit_second_setup_cell(self, offset):
        self.offset, self.weight = offset, self.scale * 10 + offset
        self.notebook.run(f"%%gpu_setup\nweight = scale * 10 + {offset}", cell_id="second")

    @rule()
    def restart(self):
        self.weight = self.scale * 10 + self.offset
        self.notebook.run("%gpu_pool restart")

    @rule(worker=st.integers(0, 1))
    def kill_a_worker(self, worker):
        pid = worker_pids(self.notebook)[worker]
        os.kill(pid, signal.SIGKILL)
        while pid in worker_pids(self.notebook):
            continue

    @rule(resume=st.booleans(), checkpoint=st.booleans(), trouble=troubles, place=places)
    def run(self, resume, checkpoint, trouble, place):
        options = " --resume" * resume + f" --checkpoint {self.folder}" * checkpoint
        cell = f"%%gpu_map config in configs -o r{options}\nscore(config)"
        if checkpoint and not resume and self.recipe not in (None, (self.version, self.weight)):
            assert "was made by a different call" in self.notebook.fail(cell).message
            self.latest = None
            return
        earlier = (self.latest or {}) if resume else {}
        self.is_saving = checkpoint
        self.fill(
            cell, {at: value for at, value in earlier.items() if self.is_for(at, value)}, trouble, place
        )

    @precondition(lambda self: self.latest is not None and len(self.latest) < ITEMS)
    @rule(trouble=troubles, place=places)
    def retry(self, trouble, place):
        self.fill("r.retry();", self.latest, trouble, place)

    @invariant()
    def every_worker_has_the_same_setup(self):
        self.notebook.run("%%gpu_all -o setups\nscale, weight")
        assert self.notebook.value("list(setups)") == [(self.scale, self.weight)] * 2

    def is_for(self, place, value):
        return value[0] == self.numbers[place]

    def fill(self, code, kept, trouble, place):
        """Run a cell that is to keep the values `kept`, and to compute the others unless they are saved."""
        if self.is_saving:
            kept = {at: self.saved[n] for at, n in enumerate(self.numbers) if n in self.saved} | kept
        trouble = None if place in kept else trouble
        assert self.attempt(code, trouble, self.numbers[place]).error == ERRORS[trouble]

        finished = self.notebook.value("nbgpu.last().completed")
        fresh = {at: (n, self.version, self.weight) for at, n in enumerate(self.numbers)}
        assert finished == {at: (fresh | kept)[at] for at in {*finished, *kept}}
        assert place not in finished if trouble else len(finished) == ITEMS
        assert not finished or self.notebook.value("r is nbgpu.last()")
        self.latest = finished
        if self.is_saving:
            self.saved = {v[0]: v for at, v in finished.items() if self.is_for(at, v)} | self.saved
            self.recipe = self.version, self.weight

    def attempt(self, code, trouble, number):
        stops = self.marks.count("stop")
        self.marks.set(f"{trouble}-{number}")
        cell = self.notebook.start(code)
        if trouble == "stop":
            self.marks.wait("stop", stops + 1)
            self.notebook.interrupt()
        self.notebook.finish(cell)
        self.marks.clear(f"{trouble}-{number}")
        return cell


PASSES = 6
PASS = """
import itertools, queue
def tenfold(n):
    for trouble in ("fail", "stop"):
        if count(f"{trouble} {era} {n}"):
            mark(trouble)
            1 / 0 if trouble == "fail" else time.sleep(600)
    mark(f"ran {era} {n}")
    return n * 10
"""
# The cell that makes the input, and the loop's heading.
INPUTS = [
    ("", f"n in range({PASSES})"),
    (f"rest = itertools.product(range({PASSES}), 'a')", "n, _ in rest"),
    (f"rest = (str(n) for n in range({PASSES}))", "n, _ in enumerate(rest)"),
    (f"q = queue.SimpleQueue()\nfor n in range({PASSES + 1}): q.put(n)", f"n in iter(q.get, {PASSES})"),
]
FORMS = {
    "heading": "%%gpu_map {heading} -o rows {options}\ntenfold(n)",
    "rows of this cell": "%%gpu_map {options}\nrows = []\nfor {heading}:\n    rows.append(tenfold(n))",
    "rows of another cell": "%%gpu_map {options}\nfor {heading}:\n    rows.append(tenfold(n))",
}
OTHER_CELLS = [
    "%%gpu_map\nothers = []\nfor n in range(3):\n    others.append(os.path.join('a', str(n)))",
    "%%gpu_map\nfor n in range(3):\n    os.path.join('a', n)",
    "%%gpu_map n in range(3)\nn",
]
attempts = {
    "trouble": st.sampled_from([None, "fail", "fail", "stop"]),
    "place": st.integers(0, PASSES - 1),
    "keeps_going": st.booleans(),
    "is_named": st.booleans(),
}
beginnings = {"form": st.sampled_from(list(FORMS)), "source": st.sampled_from(INPUTS), **attempts}


class Resumes(RuleBasedStateMachine):
    """One loop is run, and resumed any number of times. No row comes twice, and none is computed again."""

    def __init__(self, notebook, marks, eras):
        super().__init__()
        self.notebook, self.marks, self.eras = notebook, marks, eras
        notebook.run(PASS)

    @initialize(**beginnings)
    def begin(self, form, source, **attempt):
        self.form, (before, self.heading), self.era = form, source, next(self.eras)
        self.runs = {}  # for each row that has been recorded, how often its pass had run by then
        self.was_stopped = False
        self.notebook.run(f"era, rows = {self.era}, []\n{before}")
        if form == "heading":
            self.notebook.run("del rows")
        self.run("", **attempt)

    # These have no preconditions, since which passes finish differs from run to run.
    @rule(**beginnings)
    def begin_anew(self, **beginning):
        if self.runs is None or len(self.runs) == PASSES:
            self.begin(**beginning)

    @rule(**attempts)
    def resume(self, **attempt):
        self.run("--resume", **attempt)

    @rule()
    def resume_to_the_end(self):
        self.run("--resume", None, 0, keeps_going=False, is_named=False)

    @rule(code=st.sampled_from(OTHER_CELLS))
    def run_another_cell(self, code):
        self.notebook.attempt(code)

    def run(self, options, trouble, place, keeps_going, is_named):
        if self.runs is None:  # Its items are lost.
            return
        options += " --keep-going" * keeps_going + " -o passes" * (is_named and self.form != "heading")
        if self.marks.count(f"ran {self.era} {place}") or (trouble == "stop" and self.may_have_lost_items()):
            trouble = None
        stops = self.marks.count("stop")
        self.marks.set(f"{trouble} {self.era} {place}")
        cell = self.notebook.start(FORMS[self.form].format(heading=self.heading, options=options))
        if trouble == "stop":
            self.marks.wait("stop", stops + 1)
            self.notebook.interrupt()
        self.notebook.finish(cell)
        self.marks.clear(f"{trouble} {self.era} {place}")
        if self.was_stopped and "was stopped as it made one" in cell.message:
            self.runs = None
            return
        self.was_stopped |= trouble == "stop"
        assert cell.error == (None if keeps_going and trouble == "fail" else ERRORS[trouble]), cell.traceback
        self.check_rows(place if trouble else None)

    def may_have_lost_items(self):
        """Whether a stop may have come in the middle of reading, so that no pass will begin."""
        return self.was_stopped and "range" not in self.heading

    def check_rows(self, lacking):
        rows = self.notebook.value("list(rows.completed.values())" if self.form == "heading" else "rows")
        numbers = [row // 10 for row in rows]
        assert numbers == sorted(set(numbers)) and lacking not in numbers
        assert lacking is not None or numbers == list(range(PASSES))
        counts = {n: self.marks.count(f"ran {self.era} {n}") for n in range(PASSES)}
        assert self.runs.items() <= counts.items()
        self.runs |= {n: counts[n] for n in numbers}


def run_machine(make, examples, steps):
    limits = settings(
        max_examples=examples,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # Which items finish before a failure differs from run to run.
    )
    run_state_machine_as_test(seed(int(os.environ.get("NBGPU_TEST_SEED", 13)))(make), settings=limits)


@pytest.mark.timeout(1200)
@few_and_many(2, 10)
def test_every_value_is_what_the_notebook_says(notebook, marks, forget, examples):
    folders = (f"saved-{number}" for number in itertools.count())
    run_machine(lambda: Session(notebook, marks, next(folders)), examples, 25)


@pytest.mark.timeout(1200)
@few_and_many(4, 40)
def test_a_resumed_loop_has_each_row_once(notebook, marks, examples):
    eras = itertools.count()
    run_machine(lambda: Resumes(notebook, marks, eras), examples, 12)
