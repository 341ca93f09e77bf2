"""The magics in a real kernel: each option reaches the workers, and each mistake gets its message."""

import pytest

from tests.kernel import PATIENCE

MAIN_JOB = "%%gpu_map j in range(4) -o results\nX.{move} ** j"
DEFINE_X = "import torch\nX = torch.DoubleTensor([[1, 3, 2, 3], [2, 3, 5, 6], [1, 2, 3, 4]])"


def output(cell):
    return [content["data"]["text/plain"] for content in cell.contents("execute_result")]


def test_the_main_job_runs_twice(notebook):
    notebook.run(DEFINE_X)
    for _ in range(2):
        assert output(notebook.run(MAIN_JOB.format(move="to(nbgpu.device())"))) == []
        assert notebook.value("[r.sum().item() for r in results]") == [12, 35, 127, 539]
        notebook.run("del results")


@pytest.mark.gpu
def test_the_main_job_runs_twice_after_the_notebook_has_used_cuda(notebook):
    notebook.run(DEFINE_X + "\nX.cuda().sum().item()")
    for _ in range(2):
        notebook.run(MAIN_JOB.format(move="cuda()"))
        assert notebook.value("[r.sum().item() for r in results if r.is_cuda]") == [12, 35, 127, 539]
        notebook.run("del results")


@pytest.mark.gpu
def test_to_cpu_brings_cuda_results_to_the_host(notebook):
    notebook.run(DEFINE_X)
    notebook.run("%%gpu_map j in range(2) -o mapped --to cpu\nX.cuda()")
    notebook.run("%%gpu_all -o each --to cpu\nX.cuda()")
    assert notebook.value("[r.device.type for r in [*mapped, *each]]") == ["cpu"] * 4


def test_without_a_name_the_results_are_the_output(notebook):
    assert len(output(notebook.run("%%gpu_map for a, b in zip('xy', (2, 3)):  # pairs\na * b"))) == 1
    assert notebook.value("type(_).__name__, list(_)") == ("Results", ["xx", "yyy"])


def test_the_items_are_plain_python_but_options_expand(notebook):
    notebook.run("n, name = 7, 'out'")
    notebook.run("%%gpu_map x in ['$n', '{n}', *{n}] -o {name}_$n\nx")
    assert notebook.value("list(out_7)") == ["$n", "{n}", 7]


def test_a_body_may_return_and_use_ipython_syntax(notebook):
    notebook.run(
        "%%gpu_map i in range(2) -o r\nif i == 0:\n    return 'early'\nsaid = !echo item {i}\nsaid[0]"
    )
    assert notebook.value("list(r)") == ["early", "item 1"]


def test_quiet_hides_the_workers_prints(notebook):
    assert "hello" in notebook.run("%%gpu_map i in range(2) -o r\nprint('hello')").text
    cell = notebook.run("%%gpu_map i in range(2) -o r -q\nprint('hello')")
    assert (cell.text, cell.displays) == ("", [])


def test_an_error_shows_the_cells_line_and_no_frame_of_nbgpu(notebook):
    cell = notebook.fail("%%gpu_map i in [1, 0] -o r\nhalf = 0.5\nhalf / i")
    assert cell.error == "ZeroDivisionError"
    assert "half / i" in cell.traceback and "nbgpu/_" not in cell.traceback
    assert notebook.value("r.completed") == {0: 0.5}


@pytest.mark.parametrize(
    ("code", "error", "shown"),
    [
        ("%%gpu_map i in nowhere\ni", "NameError", "for i in nowhere:"),
        ("%%gpu_map i in range(2)\nx = 1\nx +* 2", "SyntaxError", "x +* 2"),
        ("%%gpu_setup\nx +* 2", "SyntaxError", "x +* 2"),
        ("%%gpu_all\nint('ten')", "ValueError", "int('ten')"),
    ],
)
def test_other_errors_have_no_frame_of_nbgpu_either(notebook, code, error, shown):
    cell = notebook.fail(code)
    assert cell.error == error
    assert shown in cell.traceback and "nbgpu/_" not in cell.traceback


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%gpu_map range(4)\n1", "TARGET in EXPR"),
        ("%%gpu_map i in range(4) --keep\ni", "--keep-going"),
        ("%%gpu_map i in 4\ni", "Did you mean range(4)?"),
        ("%%gpu_map i in range(4)\n \n", "empty"),
        ("%%gpu_map i in range(4) --pool os\ni", "nbgpu.Pool"),
        ("%%gpu_setup --pool os\n1", "nbgpu.Pool"),
        ("%%gpu_all --on 5\n1", "5"),
        ("%gpu_pool --gpus 99", "There is no GPU 99"),
        ("%gpu_pool begin", "status, start, restart, stop"),
    ],
)
def test_a_mistake_is_a_usage_error(notebook, code, message):
    cell = notebook.attempt(code)
    assert "UsageError" in cell.stderr and message in cell.stderr, cell.traceback + cell.stderr


@pytest.mark.parametrize(
    ("code", "pointer"),
    [
        ("%%gpu_map i in range(4) --workers 4\ni", "with %gpu_pool -n"),
        ("%%gpu_map i in range(4) --device cpu\ni", "--to cpu"),
        ("%%gpu_map i in range(4) --device\ni", "%gpu_pool --gpus"),
        ("%%gpu_map i in range(4) -seed\ni", "Did you mean --seed?"),
        ("%%gpu_map i in range(4) o results\ni", "Did you mean -o"),
        ("%%gpu_map --n-jobs 2\nfor i in range(4):\n    abs(i)", "with %gpu_pool -n"),
        ("%gpu_pool --seed 3", "--seed is an option of %%gpu_map"),
        ("nbgpu.map(abs, [1], device='cpu')", "to='cpu'"),
        ("nbgpu.map(abs, [1], workers=4)", "nbgpu.Pool(processes=...)"),
        ("nbgpu.map(abs, [1], random_state=4)", "Did you mean 'seed'?"),
        ("nbgpu.imap(abs, [1], output='r')", "assign them to a name"),
    ],
)
def test_an_option_by_another_name_gets_a_pointer(notebook, code, pointer):
    notebook.run("seed, device = 1, 'cuda'")
    cell = notebook.attempt(code)
    assert pointer in cell.stderr + cell.message, cell.traceback + cell.stderr


def test_a_subtraction_that_looks_like_an_option_stays_one(notebook):
    notebook.run("import numpy\nseed = 1")
    notebook.run("%%gpu_map i in numpy.arange(3) -seed -o r\nint(i)")
    assert notebook.value("list(r)") == [-1, 0, 1]
    assert notebook.fail("%%gpu_map i in numpy.arange(len(5)) -seed\ni").error == "TypeError"


def test_an_items_own_option_error_is_not_blamed_on_the_line(notebook):
    cell = notebook.fail("%%gpu_map i in range(1)\nnbgpu.map(abs, [1], retries=-1)")
    assert cell.error == "OptionError" and "retries=-1" in cell.traceback


def test_keep_going_then_resume_runs_only_what_failed(notebook):
    notebook.run("%%gpu_map i in range(3) -o r --keep-going\n6 // (i - 1)")
    assert notebook.value("r.completed, list(r.errors)") == ({0: -6, 2: 6}, [1])
    notebook.run("%%gpu_map i in range(3) -o r --resume\n'mended'")
    assert notebook.value("list(r)") == [-6, "mended", 6]


def test_retries_give_an_item_another_go(notebook):
    body = "if not os.path.exists('tried'):\n    os.mkdir('tried')\n    raise OSError\n'second go'"
    notebook.run(f"%%gpu_map i in range(1) -o r --retries 1\n{body}")
    assert notebook.value("list(r)") == ["second go"]


@pytest.mark.parametrize("line", ["%%gpu_map i in range(1)", "%%gpu_all --on 0"])
def test_a_timeout_ends_what_hangs(notebook, line):
    assert notebook.fail(f"{line} --timeout 0.2\nimport time\ntime.sleep({PATIENCE})").error == "ItemTimeout"


def test_a_seed_repeats_the_numbers(notebook):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        notebook.run(f"%%gpu_map i in range(3) -o {name} --seed {seed}\nimport random\nrandom.random()")
    assert notebook.value("a == b, len({*a, *c})") == (True, 6)


def test_a_checkpoint_spares_the_second_run(notebook):
    code = "%%gpu_map i in range(2) -o r --checkpoint 'my runs'\nos.mkdir(f'ran-{i}')\ni + 1"
    notebook.run(code)
    notebook.run("del r")
    notebook.run(code)
    assert notebook.value("list(r)") == [1, 2]
    assert (notebook.folder / "my runs").is_dir()


def test_isolate_gives_each_item_a_process(notebook):
    notebook.run("%%gpu_map i in range(3) -o r --isolate\nos.getpid()")
    assert notebook.value("len(set(r))") == 3


def test_background_binds_a_job_at_once(notebook):
    body = "import time\nwhile not os.path.exists('go'):\n    time.sleep(0.01)\ni"
    notebook.run(f"%%gpu_map i in range(2) -o job --background\n{body}")
    assert notebook.value("job.done()") is False
    (notebook.folder / "go").touch()
    notebook.run("r = job.result()")
    assert notebook.value("list(r)") == [0, 1]


def test_debug_opens_the_failed_item(notebook):
    notebook.fail("%%gpu_map i in [2, 0]\nsecret = i + 4200\n1 / i")
    cell = notebook.start("%gpu_debug 1", stdin=True)
    for command in ("p secret + 42", "q"):
        notebook.client.get_stdin_msg(timeout=PATIENCE)
        notebook.client.input(command)
    assert "4242" in notebook.finish(cell).text


def test_results_are_asked_of_a_cell_that_gives_no_value(notebook):
    assert "`r` will hold only None" in notebook.run("%%gpu_map i in range(2) -o r\nloss = i").stderr
    assert notebook.run("%%gpu_map i in range(2)\nloss = i").stderr == ""
    assert notebook.run("%%gpu_map i in range(2) -o r\nloss = i\nloss").stderr == ""


def test_many_tiny_items_have_their_own_globals_errors_and_random_numbers(notebook):
    notebook.run("import random; total = 0")
    cell = "%%gpu_map i in range(300) -o r --keep-going --seed 1\n"
    cell += "total = total + 6 // (i - 200)\ntotal, random.random()"
    notebook.run(cell)
    assert notebook.value("{i: v[0] for i, v in r.completed.items()}") == {
        i: 6 // (i - 200) for i in range(300) if i != 200
    }
    notebook.run("first = r")
    notebook.run(cell + " + 0 * os.getpid()")
    assert notebook.value("first.completed == r.completed, type(first.errors[200]).__name__") == (
        True,
        "ZeroDivisionError",
    )


@pytest.mark.parametrize(
    ("line", "body", "warning"),
    [
        ("-o r", "score = i / 2\ngc.collect()", "last line, gc.collect()"),
        ("", "score = i / 2\nscore\nprint(score)", "last line, print()"),
        ("", "    print(i)\nprint('done')", "Line 3 follows the loop's body"),
        ("", "print(i)", None),
        ("-o r", "    gc.collect()\n    i", None),
    ],
)
def test_an_ending_that_hides_the_value_or_follows_the_loop_is_named(notebook, line, body, warning):
    notebook.run("import gc")
    text = notebook.run(f"%%gpu_map i in range(2) {line}\n{body}").stderr
    assert warning in text if warning else not text


def test_the_else_of_a_pasted_loop_is_refused(notebook):
    cell = notebook.fail("%%gpu_map for i in range(2):\n    i\nelse:\n    print('done')")
    assert (cell.error, "move its code to the next cell" in cell.message) == ("SyntaxError", True)
