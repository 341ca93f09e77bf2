"""`nbgpu.optimize` beside `study.optimize`."""

import pytest

pytest.importorskip("optuna")
pytestmark = pytest.mark.libraries


@pytest.fixture(autouse=True)
def optuna_imported(notebook):
    notebook.run(
        "import optuna\noptuna.logging.set_verbosity(optuna.logging.WARNING)\nstudy = optuna.create_study()"
    )


def states(notebook):
    return notebook.value("[trial.state.name for trial in study.trials]")


@pytest.mark.parametrize("storage", [None, "sqlite:///:memory:"])
def test_one_worker_gives_the_trials_of_the_plain_search(notebook, storage):
    notebook.run(f"""
def objective(trial):
    x = trial.suggest_float("x", 1e-3, 10, log=True) + trial.suggest_int("n", 0, 4, step=2)
    trial.set_user_attr("kind", [trial.suggest_categorical("kind", ["a", None, 2.5]), trial.number])
    for step in range(3):
        trial.report(x - step, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x

def search(run):
    sampler, seen = optuna.samplers.TPESampler(seed=0, n_startup_trials=4), []
    study = optuna.create_study(storage={storage!r}, sampler=sampler)
    study.enqueue_trial({{"n": 4}})
    run(study, objective, 14, callbacks=[lambda study, trial: seen.append(trial.number)])
    facts = lambda t: (t.state.name, t.value, t.params, t.user_attrs, t.intermediate_values)
    return seen, list(map(facts, study.trials))

with nbgpu.Pool(1) as pool:
    mapped = search(lambda *args, **more: nbgpu.optimize(*args, pool=pool, **more))""")
    seen, trials = notebook.value("mapped")
    assert (seen, trials) == notebook.value("search(optuna.Study.optimize)")
    expected = [{"COMPLETE": "done", "PRUNED": "pruned"}[state] for state, *_ in trials]
    assert "pruned" in expected and notebook.value("nbgpu.last().to_frame().status.tolist()") == expected


def test_a_trial_starts_whenever_a_worker_is_free(notebook, marks):
    notebook.run("""
def objective(trial):
    running = len(trial.study.get_trials(states=[optuna.trial.TrialState.RUNNING]))
    nbgpu.log(x=trial.suggest_int("x", 3, 3))
    until("quick", 5) if trial.number == 0 else mark("quick")
    return running
nbgpu.optimize(study, objective, 6)""")
    assert states(notebook) == ["COMPLETE"] * 6
    assert notebook.value("max(trial.value for trial in study.trials)") == 2
    table = notebook.value("nbgpu.last().history().to_dict('list')")
    assert table == {"trial": [*range(6)], "x": [3] * 6, "step": [0] * 6, "logged.x": [3] * 6}


def test_an_objective_that_names_the_study_reaches_the_real_one(notebook):
    cell = notebook.run("""
class Net: ...
def objective(trial):
    assert isinstance(trial, optuna.Trial) and isinstance(study, optuna.Study)
    assert trial.suggest_categorical("net", [Net]) is Net
    study.set_user_attr("latest", study.direction.name)
    if len(study.trials) > 3:
        study.stop()
    return 1
warnings.filterwarnings("ignore", "Choices for a categorical")
nbgpu.optimize(study, objective)""")
    assert set(states(notebook)) == {"COMPLETE"} and 4 <= len(states(notebook)) <= 6
    assert notebook.value("study.user_attrs, study.best_params['net'] is Net") == (
        {"latest": "MINIMIZE"},
        True,
    )
    assert not cell.stderr and notebook.value("len(__import__('copy').deepcopy(study).trials)") >= 4


def test_a_grid_ends_the_search_and_so_does_the_timeout(notebook):
    notebook.run("study = optuna.create_study(sampler=optuna.samplers.GridSampler({'x': [1, 2, 3]}))")
    notebook.run("nbgpu.optimize(study, lambda trial: trial.suggest_int('x', 1, 3))")
    assert notebook.value("{trial.value for trial in study.trials}") == {1, 2, 3}
    notebook.run("study = optuna.create_study(directions=['minimize'] * 2)")
    notebook.run("nbgpu.optimize(study, lambda trial: (1, 2), n_trials=0)")
    notebook.run("nbgpu.optimize(study, lambda trial: (1, 2), timeout=0)")
    assert states(notebook) == []
    notebook.run("nbgpu.optimize(study, lambda trial: (1, 2), timeout=0.001)")
    assert set(states(notebook)) == {"COMPLETE"}


FAILING = "lambda trial: {} if trial.number == 1 else 0"


@pytest.mark.parametrize(("fault", "error"), [("1 / 0", "ZeroDivisionError"), ("os._exit(1)", "WorkerDied")])
def test_a_failure_ends_the_search_unless_it_is_caught(notebook, fault, error):
    assert notebook.fail(f"nbgpu.optimize(study, {FAILING.format(fault)})").error == error
    assert [state for state in states(notebook) if state != "COMPLETE"] == ["FAIL"]
    for option in ("catch=(ZeroDivisionError, nbgpu.WorkerDied)", "keep_going=True"):
        notebook.run(f"nbgpu.optimize(study := optuna.create_study(), {FAILING.format(fault)}, 4, {option})")
        assert states(notebook) == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]


def test_a_retry_goes_on_with_its_trial_and_optunas_errors_reach_the_objective(notebook):
    notebook.run("""
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    if not nbgpu.item().attempt:
        trial.set_user_attr("first", x)
        trial.suggest_float("y", 1, 0)
    return x
nbgpu.optimize(study, objective, 2, retries=1)""")
    assert notebook.value("[t.value == t.user_attrs['first'] for t in study.trials]") == [True, True]
    assert "low" in notebook.fail("nbgpu.optimize(study, objective, 1)").message


def test_an_interrupt_leaves_no_trial_running(notebook, marks):
    cell = notebook.start("nbgpu.optimize(study, lambda t: t.number and (mark('held'), until('never')), 9)")
    marks.wait("held", 2)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert states(notebook) == ["COMPLETE", "FAIL", "FAIL"]
    assert "the best is trial 0, with 0 at {}." in cell.text
    assert notebook.value("nbgpu.last().to_frame().worker.notna().all().item()")
    notebook.run("nbgpu.optimize(study, lambda trial: 1, 1)")
    assert states(notebook)[3:] == ["COMPLETE"]


def test_a_callback_cannot_wait_for_the_workers_that_wait_for_it(notebook):
    cell = notebook.fail("nbgpu.optimize(study, lambda t: 1, 4, callbacks=[lambda *_: nbgpu.map(abs, [-1])])")
    assert "cannot use the search's pool" in cell.message
    assert notebook.value("list(nbgpu.map(abs, [-1]))") == [1]


def test_what_the_objective_saves_is_real_and_its_copies_still_report(notebook):
    notebook.run("""
import copy, pickle
from pathlib import Path
from optuna import artifacts
warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
store = artifacts.FileSystemArtifactStore(".")
def objective(trial):
    x = copy.deepcopy([trial])[0].suggest_int("x", 7, 7)
    (file := nbgpu.item().dir / "saved").write_bytes(pickle.dumps((trial, study)))
    name = artifacts.upload_artifact(artifact_store=store, file_path=file, study_or_trial=trial)
    trial.set_user_attr("saved", name)
    return x
nbgpu.optimize(study, objective, 1)
content = Path(study.best_trial.user_attrs["saved"]).read_bytes()
trial, saved = pickle.loads(content)""")
    assert notebook.value("study.best_params, trial.params, saved.trials[0].params") == ({"x": 7},) * 3
    listed = "artifacts.get_all_artifact_meta(study.best_trial, storage=study._storage)"
    assert notebook.value(f"b'nbgpu' in content, len({listed})") == (False, 1)


def test_objects_can_be_choices(notebook):
    notebook.run("""
from torch import nn
warnings.filterwarnings("ignore", "Choices for a categorical")
layers = [nn.LeakyReLU(0.25), nn.LeakyReLU(0.5)]
for _ in range(2):
    nbgpu.optimize(study, lambda trial: trial.suggest_categorical("layer", layers).negative_slope, 3)""")
    assert notebook.value("[t.value == t.params['layer'].negative_slope for t in study.trials]") == [True] * 6


def test_a_value_that_the_study_refuses_is_a_failure_in_the_results_too(notebook):
    notebook.run("nbgpu.optimize(study, lambda trial: [1, float('nan'), None][trial.number], 3)")
    assert states(notebook) == ["COMPLETE", "FAIL", "FAIL"]
    assert notebook.value("nbgpu.last().to_frame().status.tolist()") == ["done", "failed", "failed"]


def test_a_study_that_goes_on_repeats_no_random_numbers(notebook):
    notebook.run("""
import numpy, random
draw = lambda trial: (random.random(), numpy.random.rand())
study = optuna.create_study(directions=["minimize"] * 2)
for _ in range(2):
    nbgpu.optimize(study, draw, 2, seed=0)""")
    assert notebook.value("len({value for trial in study.trials for value in trial.values})") == 8


def test_a_callback_that_expects_to_see_the_objectives_state_is_warned(notebook):
    cell = notebook.run("""
class Objective:
    def __call__(self, trial):
        self.model = 1
        return 1
    def keep_best(self, study, trial): ...
nbgpu.optimize(study, objective := Objective(), 1, callbacks=[objective.keep_best])""")
    assert "trial.set_user_attr" in cell.stderr


def test_a_callback_that_raises_ends_the_search(notebook):
    cell = notebook.fail("nbgpu.optimize(study, lambda trial: 1, callbacks=[lambda study, trial: 1 / 0])")
    assert cell.error == "ZeroDivisionError" and "RUNNING" not in states(notebook)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("abs, study", "optuna.Study"),
        ("study, abs, -1", "n_trials"),
        ("study, abs, 1, checkpoint='c'", "storage"),
        ("study, abs, 1, n_jobs=4", "%gpu_pool"),
        ("study, abs, 1, catch='ValueError'", "classes of exceptions"),
    ],
)
def test_wrong_arguments_are_named(notebook, arguments, words):
    cell = notebook.fail(f"nbgpu.optimize({arguments})")
    assert cell.error == "OptionError" and words in cell.message and states(notebook) == []
