"""A whole loop's counters, which the notebook advances ahead of the work."""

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
