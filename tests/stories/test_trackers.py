"""Items and the experiment tracker's run that is open in the notebook."""

import pytest

from tests.kernel import wait_until
from tests.stories.libraries import needs, own_kernel
from tests.stories.loop import mapped

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, pool_options):
    yield from own_kernel(tmp_path_factory.mktemp("trackers"), pool_options)


@pytest.fixture
def experiment(notebook, tmp_path):
    """A notebook with a new MLflow store. `runs()` gives each run's name, status, parent and metrics."""
    notebook.run(f"""
import mlflow
mlflow.set_tracking_uri({(tmp_path / "mlruns").as_uri()!r})
mlflow.set_experiment("cv")
def runs():
    found = mlflow.search_runs(search_all_experiments=True, output_format="list")
    names = {{run.info.run_id: run.info.run_name for run in found}}
    parent = lambda run: names.get(run.data.tags.get("mlflow.parentRunId"))
    return sorted((run.info.run_name, run.info.status, parent(run), run.data.metrics) for run in found)
""")
    yield notebook
    notebook.run("mlflow.end_run()")


@needs("mlflow")
def test_items_log_to_the_open_mlflow_run(experiment):
    for name in ("first", "second"):
        cell = experiment.run(f"""
with mlflow.start_run(run_name={name!r}):
    r = nbgpu.map(lambda j: mlflow.log_metric(f"auc{{j}}", j), range(3))""")
        assert "Warning" not in cell.stderr
    metrics = {"auc0": 0, "auc1": 1, "auc2": 2}
    assert experiment.value("runs()") == [(name, "FINISHED", None, metrics) for name in ("first", "second")]
    assert mapped(experiment, "mlflow.active_run()") == [None] * 3


@needs("mlflow")
def test_nested_runs_get_the_notebooks_as_their_parent_and_end_with_their_item(experiment):
    experiment.run("mlflow.start_run(run_name='sweep')")
    body = "mlflow.start_run(run_name=f'fold {j}', nested=True)\nmlflow.log_metric('j', j)\nj"
    mapped(experiment, body, "j in range(4)")
    folds = [(f"fold {j}", "FINISHED", "sweep", {"j": j}) for j in range(4)]
    assert experiment.value("runs()") == [*folds, ("sweep", "RUNNING", None, {})]


@needs("mlflow")
def test_without_an_open_run_an_items_run_is_in_the_notebooks_experiment(experiment):
    mapped(experiment, "mlflow.log_metric('j', j)\nj")
    seen = "sorted((r.data.metrics['j'], r.info.status) for r in mlflow.search_runs(output_format='list'))"
    assert experiment.value(seen) == [(j, "FINISHED") for j in range(3)]


@needs("mlflow")
def test_a_worker_that_ends_leaves_the_notebooks_run_open(experiment):
    experiment.run("import atexit\nmlflow.start_run(run_name='sweep')")
    # Exit handlers run from the last to the first, so the file shows that MLflow's has run.
    body = "atexit.register(open, 'ended', 'w')\nimport mlflow as m\nm.log_metric('j', 1)\nj"
    mapped(experiment, body, "--isolate j in [0]")
    wait_until((experiment.folder / "ended").exists)
    assert experiment.value("runs()") == [("sweep", "RUNNING", None, {"j": 1})]


@pytest.fixture
def wandb_run(notebook):
    notebook.run("import wandb\nrun = wandb.init()")
    yield notebook
    notebook.run("run.finish()")


@needs("wandb")
def test_looking_for_the_open_wandb_run_gives_a_warning_with_the_fix(wandb_run):
    cell = wandb_run.run("r = nbgpu.map(lambda j: wandb.run and wandb.log({'j': j}), range(4))")
    assert cell.stderr.count("Weights & Biases run is not open") == 1 and "`run.log(...)`" in cell.stderr
    cell = wandb_run.fail("nbgpu.map(lambda j: wandb.log({'j': j}), range(4))")
    assert cell.stderr.count("Weights & Biases run is not open") == 1
    wandb_run.run("run.finish()")
    assert mapped(wandb_run, "wandb.run") == [None] * 3


@needs("wandb")
@pytest.mark.local
def test_items_log_to_a_wandb_run_in_a_variable_and_later_ones_to_their_own(wandb_run):
    mapped(wandb_run, "run.log({f'auc{j}': j})\nj", "j in range(4)")
    body = "with wandb.init() as own:\n    wandb.log({'own': j})\nown.id"
    assert len({wandb_run.value("run.id"), *mapped(wandb_run, body, "--timeout 90 j in range(2)")}) == 3
    wandb_run.run("run.log({'last': 4})")
    summary = wandb_run.value("{key: each for key, each in dict(run.summary).items() if key[0] != '_'}")
    assert summary == {"auc0": 0, "auc1": 1, "auc2": 2, "auc3": 3, "last": 4}
