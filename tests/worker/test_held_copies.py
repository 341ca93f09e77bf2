"""A copy that an item has stored is opened anew, also where Python does not count that reference."""

CELLS = """
def keep(function): yield function
def hook(): pass
%gpu_pool -n 1
nbgpu.setup(lambda: {"stored": []})
def item(j):
    if j == 0:
        return stored.append(keep(hook))
    hook.mark = j
    return hasattr(next(stored[0]), "mark")
"""


def test_a_function_in_a_lasting_generator_is_no_part_of_the_next_items_copy(new_notebook):
    notebook = new_notebook()
    notebook.run(f"import nbgpu{CELLS}")
    assert notebook.value("list(nbgpu.map(item, range(2)))") == [None, False]
