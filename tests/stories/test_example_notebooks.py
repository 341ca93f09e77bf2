"""Runs each example at a small size. Their last cells compare them with the plain loop."""

import json
import os
import re
import string

import psutil
import pytest

from tests.kernel import PATIENCE, ROOT, wait_until

EXAMPLES = ROOT / "notebooks"


def code_cells(name):
    """The source and tags of each code cell."""
    cells = json.loads((EXAMPLES / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    return [("".join(c["source"]), c["metadata"].get("tags", [])) for c in cells if c["cell_type"] == "code"]


def run_example(kernel, name, special=None, **parameters):
    """Run every cell, and give their text. `special` maps a tag to another way of running its cell."""
    text = ""
    for source, tags in code_cells(name):
        if "parameters" in tags:
            source += "".join(f"\n{key}; {key} = {value!r}" for key, value in parameters.items())
        run = next((way for tag, way in (special or {}).items() if tag in tags), kernel.run)
        cell = run(source)
        assert cell.error is None, cell.traceback
        text += cell.text
    assert ": Warning: " not in text, "an example gives none of nbgpu's warnings"
    return text


@pytest.fixture
def kernel(new_notebook, pool_options):
    kernel = new_notebook()
    kernel.run(f"%gpu_pool {pool_options}")
    return kernel


def expected_device(kernel):
    return "cuda" if kernel.value("torch.cuda.is_available()") else "cpu"


@pytest.mark.slow
def test_the_sweep_returns_trained_models(new_notebook):
    kernel = new_notebook()
    text = run_example(kernel, "learning_rate_sweep", RATES=[0.001, 0.1, 0.5], EPOCHS=4, WORKERS=2)
    assert "All 3 models match the plain loop." in text
    scores = kernel.value("scores")
    assert scores[0] < 0.5 and scores[2] > 0.85
    assert kernel.value("models[0].hidden.weight.device.type") == expected_device(kernel)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({"TRIALS": 16, "EPOCHS": 4, "WORKERS": 2}, id="small"),
        pytest.param({}, id="full", marks=pytest.mark.gpu),
    ],
)
def test_the_search_prunes_and_draws_curves(new_notebook, sizes):
    kernel = new_notebook()
    text = run_example(kernel, "optuna_search", **sizes)
    assert "The best trial matches the plain run." in text
    epochs = kernel.value("[len(trial.intermediate_values) for trial in study.trials]")
    assert kernel.value("history.groupby('trial').size().tolist()") == epochs
    assert kernel.value("study.best_value") > 0.85
    assert sizes or kernel.value("len(pruned) > 0 and x_train.is_cuda")  # A small search may prune none.
    pages = [data.get("text/html", "") for cell in kernel.cells.values() for data in cell.displays]
    assert any("accuracy by step" in page for page in pages)


@pytest.mark.slow
def test_the_quantum_centroids_classify(kernel):
    text = run_example(kernel, "quantum_centroids", ROWS=3000, BATCH_SIZE=400)
    assert "All 3 centroids match the plain loop." in text
    assert kernel.value("[round(c.trace().item(), 9) for c in classifier.centroids_]") == [1, 1, 1]
    assert kernel.value("float(classifier.score(X_test, y_test))") > 0.8
    assert kernel.value("classifier.centroids_[0].device.type") == expected_device(kernel)


@pytest.mark.slow
def test_distributed_training_matches_one_process(new_notebook):
    kernel = new_notebook()
    text = run_example(kernel, "distributed_training", STEPS=20)
    assert "rank 0 of 2" in text and "rank 1 of 2" in text
    assert "The weights match the plain loop." in text
    assert kernel.value("right.double().mean().item()") > 0.8


RANDOM_MODEL = """
from transformers import BertConfig, BertModel
config = BertConfig(
    vocab_size={words}, hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
)
BertModel(config).save_pretrained({folder!r})
"""

# Notes each load, and has the first worker that gets the middle batch wait to be killed.
WATCH_THE_ENCODER = """%%gpu_setup
import os, pathlib, threading
pathlib.Path(f"loaded-{os.getpid()}").touch()
def encoder(batch, encode=encoder, middle=batches[len(batches) // 2]):
    if batch == middle and not list(pathlib.Path().glob("halfway-*")):
        pathlib.Path(f"halfway-{os.getpid()}").touch()
        threading.Event().wait()
    return encode(batch)
"""


def save_random_model(kernel, folder):
    """MiniLM's architecture, with random weights and a vocabulary of letters."""
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", *letters]
    kernel.run(RANDOM_MODEL.format(words=len(words), folder=str(folder)))
    (folder / "vocab.txt").write_text("\n".join(words))
    return str(folder)


@pytest.mark.slow
def test_the_embeddings_survive_a_killed_worker(kernel, tmp_path):
    def kill_one_halfway(source):
        kernel.run(WATCH_THE_ENCODER)
        cell = kernel.start(source)
        [mark] = wait_until(lambda: list(tmp_path.glob("halfway-*")), PATIENCE)
        psutil.Process(int(mark.name.partition("-")[2])).kill()
        return kernel.finish(cell)

    is_offline = os.environ.get("HF_HUB_OFFLINE") == "1"
    model = {"MODEL": save_random_model(kernel, tmp_path / "model")} if is_offline else {}
    text = run_example(kernel, "embeddings", {"embed": kill_one_halfway}, TEXTS=96, BATCH_SIZE=8, **model)

    assert "All 96 embeddings match the plain loop." in text
    assert kernel.value("tuple(embeddings.shape), len(embeddings.unique(dim=0))") == ((96, 384), 96)
    kernel.run("%%gpu_all -o shapes\ntuple(encoder(['ready']).shape)")
    assert kernel.value("list(shapes)") == [(1, 384)] * 2
    assert len(list(tmp_path.glob("loaded-*"))) == 3
    if not is_offline:
        assert "played the violin at the harbour" in kernel.value("texts[best.indices[0]]")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_an_example_is_ready_for_another_machine(path):
    text = path.read_text(encoding="utf-8")
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in json.loads(text)["cells"])
    assert "%pip install" in code_cells(path.stem)[0][0]
    assert not re.search(r"""["' ](/\w+/|[A-Z]:\\\\)""", text)
