"""`--resume` and `.retry()` go on from the latest run of a cell, and from the items as they ran."""

import pytest

SWEEP = "%%gpu_map fold in range(4) -o r{}\nscore(fold){}"
RESUME = SWEEP.format(" --resume", "")

TYPOS = {
    "in a function": ("def score(fold): return new_modle(fold)", ""),
    "in the body": ("", ")"),
    "cannot be sent": ("lock = __import__('threading').Lock()\ndef score(fold): return lock", ""),
}


def run_a_baseline_and_then_a_typo(notebook, typo):
    definition, ending = TYPOS[typo]
    notebook.run("def score(fold): return 0.8")
    notebook.run(SWEEP.format("", ""))
    notebook.run(f"baseline = r\n{definition}")
    notebook.fail(SWEEP.format("", ending))
    assert notebook.value("list(r)") == [0.8] * 4
    notebook.run("def score(fold): return 0.95")


@pytest.mark.parametrize("typo", TYPOS)
def test_resume_after_a_run_without_a_result_gives_the_new_scores(notebook, typo):
    run_a_baseline_and_then_a_typo(notebook, typo)
    assert "only the latest run is resumed" in notebook.run(RESUME).text
    assert notebook.value("list(r), list(baseline)") == ([0.95] * 4, [0.8] * 4)


def test_a_new_checkpoint_does_not_get_the_old_scores(notebook):
    run_a_baseline_and_then_a_typo(notebook, "in a function")
    notebook.run(SWEEP.format(" --resume --checkpoint saved", ""))
    assert "reusing 4 of 4" in notebook.run(SWEEP.format(" --checkpoint saved", "")).text
    assert notebook.value("list(r)") == [0.95] * 4


def test_retry_goes_on_with_the_latest_run_and_leaves_the_earlier_list_alone(notebook):
    run_a_baseline_and_then_a_typo(notebook, "in a function")
    notebook.run("returned = r.retry()")
    assert notebook.value("returned is r, list(r), list(baseline.retry())") == (True, [0.95] * 4, [0.8] * 4)


def test_retry_cannot_go_on_with_a_run_that_never_began(notebook):
    run_a_baseline_and_then_a_typo(notebook, "in the body")
    assert "Run that cell again" in notebook.fail("r.retry()").message


def test_resume_after_a_stop_before_the_first_result(notebook, marks):
    notebook.run("def score(fold): return 0.8")
    notebook.run(SWEEP.format("", ""))
    notebook.run("def score(fold): mark('begun'), time.sleep(600)")
    cell = notebook.start(SWEEP.format("", ""))
    marks.wait("begun")
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    notebook.run("def score(fold): return 0.95")
    notebook.run(RESUME)
    assert notebook.value("list(r)") == [0.95] * 4


def test_a_typo_in_a_resumed_run_costs_nothing(notebook):
    notebook.run("def score(fold): return 6 // fold")
    notebook.run(SWEEP.format(" --keep-going", ""))
    notebook.fail(SWEEP.format(" --resume", ")"))
    notebook.run("def score(fold): return 'mended'")
    notebook.run(RESUME)
    assert notebook.value("list(r)") == ["mended", 6, 3, 2]


def test_a_whole_loop_is_not_resumed_past_a_run_that_did_not_compile(notebook):
    loop = "%%gpu_map -o r{}\nscores = []\nfor fold in range(3):\n    scores.append(score(fold)){}"
    notebook.run("def score(fold): return 0.8")
    notebook.run(loop.format("", ""))
    notebook.run("def score(fold): return 0.95")
    notebook.fail(loop.format("", ")"))
    notebook.run(loop.format(" --resume", ""))
    assert notebook.value("scores") == [0.95] * 3


@pytest.mark.parametrize("source", ["items", "(each for each in items)"])
@pytest.mark.parametrize(
    ("make", "edit", "ran_again"),
    [
        ("[{0: 1}, {0: 2}]", "items[0][0] = 5", 1),
        ("[np.full(50_000, 1), np.full(50_000, 2)]", "items[0][0] = 5", 1),
        ("torch.tensor([[1], [2]]).unbind()", "items[0].numpy()[0] = 5", 1),
        ("[{0: 1, 'data': data}, {0: 2, 'data': data}]", "items[0][0] = data[0] = 5", 2),
    ],
)
def test_an_item_that_was_edited_in_place_runs_again(notebook, marks, source, make, edit, ran_again):
    cell = f"%%gpu_map item in {source} -o r{{}}\nmark('ran')\nint(item[0]) * 10"
    notebook.run(f"import numpy as np, torch\ndata = np.zeros(50_000)\nitems = {make}")
    notebook.run(cell.format(""))
    notebook.run(cell.format(" --resume"))
    assert marks.count("ran") == 2
    notebook.run(cell.format(""))
    notebook.run(edit)
    assert "edited after it ran: item 0" in notebook.run(cell.format(" --resume")).text
    assert (notebook.value("list(r)"), marks.count("ran")) == ([50, 20], 4 + ran_again)


def test_retry_does_not_save_a_value_for_an_item_that_was_edited_since(notebook):
    notebook.run("""
def tenth(config): return 10 // config["n"]
configs = [{"n": 1}, {"n": 0}]
r = nbgpu.map(tenth, configs, keep_going=True, checkpoint="saved")
configs[0]["n"], configs[1]["n"] = 5, 2
r.retry()""")
    assert notebook.value("list(r), list(nbgpu.map(tenth, configs, checkpoint='saved'))") == ([10, 5], [2, 5])


def test_a_relative_checkpoint_folder_stays_put(notebook):
    notebook.run("r = nbgpu.map(lambda i: 6 // i, [0, 1], keep_going=True, checkpoint='saved')")
    notebook.run("os.mkdir('elsewhere'), os.chdir('elsewhere'), r.retry(abs)")
    assert len(list(notebook.folder.glob("saved/results-*/*.pkl"))) == 2
    assert not list((notebook.folder / "elsewhere").iterdir())


@pytest.mark.parametrize("word", ["r'my runs'", 'f"my {name}"', "\u201cmy runs\u201d", "\u2018my runs\u2019"])
def test_pasted_quotes_are_no_part_of_a_folder(notebook, word):
    notebook.run("name = 'runs'")
    notebook.run(f"%%gpu_map i in [0] --checkpoint {word}\ni")
    assert [path.name for path in notebook.folder.iterdir()] == ["my runs"]


def test_a_run_without_a_name_says_where_its_results_are_and_can_be_resumed(notebook, marks):
    cell = "%%gpu_map i in [1, 2, 0]{}\nmark(i)\nshare(i)"
    notebook.run("def share(i): return 6 // i")
    assert "(2 of 3) is in nbgpu.last()" in notebook.fail(cell.format("")).text
    notebook.run("share = str")
    notebook.run(cell.format(" -o r --resume"))
    assert (notebook.value("list(r)"), marks.count(1)) == ([6, 3, "0"], 1)


def test_another_cell_does_not_resume_a_run_without_a_name(notebook):
    notebook.run("%%gpu_map i in range(2)\n'first'")
    notebook.run("%%gpu_map i in range(2) -o r --resume\n'second'")
    assert notebook.value("list(r)") == ["second"] * 2


def test_a_stop_while_an_item_is_packed_loses_nothing_of_its_generator(notebook, marks):
    notebook.run("""
class Number(int):
    def __reduce__(self):
        if self == 2 and len(nbgpu.last()) == 3 and mark("stopped") == 1:
            raise KeyboardInterrupt
        return int, (int(self),)
rest = (Number(n) for n in range(5))""")
    cell = "%%gpu_map n in rest -o r{}\n-n"
    assert notebook.fail(cell.format("")).error == "KeyboardInterrupt"
    notebook.run(cell.format(" --resume"))
    assert notebook.value("list(r)") == [0, -1, -2, -3, -4]
