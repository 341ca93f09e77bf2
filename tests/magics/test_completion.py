import IPython
import pytest

from nbgpu._magics.options import GPU_POOL, GRAMMARS
from tests.kernel import PATIENCE


def offered(notebook, code):
    """What the text would become with each completion."""
    reply = notebook.client.complete(code, reply=True, timeout=PATIENCE)["content"]
    return {code[: reply["cursor_start"]] + match for match in reply["matches"]}


@pytest.mark.parametrize(
    ("before", "typed", "words"),
    [
        ("%%gpu_map j in range(4) ", "--kee", ["--keep-going"]),
        ("%%gpu_map ", "--keep-g", ["--keep-going"]),
        ("%%gpu_map j in range(4) ", "--res", ["--resume"]),
        ("%%gpu_map j in range(4) --to ", "c", ["cpu", "cuda"]),
        ("%%gpu_map j in range(4) --to=", "c", ["cpu", "cuda"]),
        ("%%gpu_all --to=", "", ["cpu", "cuda"]),
        ("%%gpu_map --seed=1 --checkpoint=", "many_it", ["many_items"]),
        ("%gpu_pool --per-gpu=", "a", ["auto"]),
        ("%gpu_pool --gpus=0 ", "--gpus", ["--gpus-per-worker"]),
        ("%gpu_pool -n 2 ", "st", ["start"]),
        ("%%gpu_map j in ", "many_it", ["many_items"]),
        ("%%gpu_setup ", "--poo", ["--pool"]),
        ("%%gpu_all ", "--dis", ["--distributed"]),
        ("%gpu_pool ", "sta", ["start", "status"]),
        ("%gpu_pool --env A=1 ", "--en", ["--env"]),
        ("%gpu_pool --gpus ", "no", ["none"]),
    ],
)
def test_tab_completes(notebook, before, typed, words):
    notebook.run("many_items = []")
    assert {before + word for word in words} == offered(notebook, before + typed)


def test_tab_offers_only_options_that_can_follow(notebook):
    last_words = {text.split()[-1] for text in offered(notebook, "%%gpu_all -o r --to cpu --")}
    assert last_words == {"--on", "--distributed", "--timeout", "--pool"}


@pytest.mark.parametrize("line", ["%gpu_pool check --", "%gpu_pool stop ", "%gpu_pool status --g"])
def test_tab_offers_no_option_after_an_action_that_takes_none(notebook, line):
    assert {text.split()[-1] for text in offered(notebook, line)}.isdisjoint(GPU_POOL.by_name)


@pytest.mark.skipif(IPython.version_info < (8, 6), reason="IPython itself chooses where a completion begins")
def test_a_completion_begins_where_the_cells_rival_words_do(notebook):
    """JupyterLab ranks `gpu_map` above `--keep-going` for the letter g, but not above `going`."""
    code = "%%gpu_map j in range(4) --keep-g"
    reply = notebook.client.complete(code, reply=True, timeout=PATIENCE)["content"]
    assert (code[reply["cursor_start"] :], reply["matches"]) == ("g", ["going"])


@pytest.mark.parametrize("grammar", GRAMMARS, ids=lambda grammar: grammar.magic)
def test_the_help_has_every_option_and_an_example(notebook, grammar):
    reply = notebook.client.execute(f"{grammar.magic}?", reply=True, timeout=PATIENCE)["content"]
    text = reply["payload"][0]["data"]["text/plain"]
    assert grammar.magic in text.partition("Example")[2]
    assert {*grammar.by_name, *grammar.actions} <= set(text.replace(",", " ").split())
