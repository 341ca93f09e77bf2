"""A whole loop's counters, which the notebook advances ahead of the work."""

import pytest

LOOP = """%%gpu_map
fold, out = 0, []
for n in range(3):
    fold += 1
    out.append(helpers.f(n) * fold)
"""


def test_a_loop_with_a_counter_uses_a_module_that_has_variables(notebook, write):
    write("helpers", "TABLE = {'a': 1}\ndef f(n): return n + TABLE['a']")
    notebook.run("import helpers\nearlier = nbgpu.last()")
    notebook.run(LOOP)
    assert notebook.value("fold, out, nbgpu.last() is not earlier") == (3, [1, 4, 9], True)


COUNTING = """
for n in range(6):
    step += 1
    y = work(step)
    {}
    z = work(-step)
    out.append(y + z + step)
"""


@pytest.fixture
def counting(notebook):
    notebook.run("""import os
def work(x):
    assert x != -4 or os.path.exists("mended")
    return x
step, out = 0, []""")


def test_a_counter_is_up_to_date_when_the_bookkeeping_raises_and_is_not_counted_twice(notebook, counting):
    loop = COUNTING.format("if len(out) == 2: raise KeyError")
    assert notebook.fail(f"%%gpu_map{loop}").error == "KeyError"
    assert notebook.value("step, out") == (3, [1, 2])
    assert "cannot be resumed" in notebook.fail(f"%%gpu_map --resume{loop}").message


@pytest.mark.parametrize("line", ["pass", "if len(out) > 9: break", "if len(out) > 9 + step: break"])
def test_a_pass_whose_work_has_failed_is_counted_once_after_resume(notebook, counting, line):
    loop = COUNTING.format(line)
    assert notebook.fail(f"%%gpu_map{loop}").error == "AssertionError"
    (notebook.folder / "mended").touch()
    notebook.run(f"%%gpu_map --resume{loop}")
    assert notebook.value("step, out") == (6, [1, 2, 3, 4, 5, 6])
