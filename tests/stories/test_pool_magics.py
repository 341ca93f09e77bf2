"""`%gpu_pool`, and the magics whose names last. They change the pool, so each test has its own kernel."""


def in_workers(notebook, expression, options=""):
    notebook.run(f"%%gpu_all -o values {options}\n{expression}")
    return notebook.value("list(values)")


def pids(notebook):
    return set(in_workers(notebook, "__import__('os').getpid()"))


def test_loading_and_status_start_no_worker_and_stop_leaves_no_process(new_notebook):
    notebook = new_notebook()
    notebook.run("%reload_ext nbgpu")
    assert "No workers are running" in notebook.run("%gpu_pool").stdout
    notebook.run("%gpu_pool stop")
    assert notebook.descendants() == []
    assert notebook.value("'torch' in __import__('sys').modules") is False


def test_the_life_of_the_default_pool(light_notebook):
    notebook = light_notebook()
    line = "-n 2 --gpus none --env CACHE=$name/{worker}"
    notebook.run(f"def start(name):\n    %gpu_pool {line}\nstart('cache')")
    notebook.run("%%gpu_setup\nimport os")
    assert in_workers(notebook, "os.environ['CACHE']") == ["cache/0", "cache/1"]
    first = pids(notebook)

    notebook.run("start('cache')\n%gpu_pool start")
    assert pids(notebook) == first
    assert "<table" in notebook.run("%gpu_pool").displays[-1]["text/html"]

    notebook.run("%gpu_pool restart")
    assert pids(notebook).isdisjoint(first)
    assert in_workers(notebook, "os.environ['CACHE']") == ["cache/0", "cache/1"]

    notebook.run("%gpu_pool -n 1")
    assert in_workers(notebook, "os.environ.get('CACHE')") == [None]
    second = pids(notebook)
    notebook.run("%gpu_pool restart -n 1")
    assert pids(notebook).isdisjoint(second)

    notebook.run("%gpu_pool stop")
    assert "No workers are running" in notebook.run("%gpu_pool status").stdout
    notebook.run("%gpu_pool -n 1")
    assert notebook.fail("%%gpu_all\nos").error == "NameError"


def test_an_edited_setup_cell_takes_its_old_place(light_notebook):
    notebook = light_notebook()
    notebook.run("%gpu_pool -n 1")
    notebook.run("%%gpu_setup\nsteps = ['old']", cell_id="first")
    notebook.run("%%gpu_setup\nsteps.append('second')", cell_id="second")
    notebook.run("%%gpu_setup\nsteps = ['new']\nedited = True", cell_id="first")
    # These share a cell, and so its id, but are two setup cells.
    loop = "for n in (1, 2):\n    get_ipython().run_cell_magic('gpu_setup', '', f'steps.append({n})')"
    notebook.run(loop, cell_id="third")
    notebook.run("%gpu_pool restart")
    assert in_workers(notebook, "steps") == [["new", "second", 1, 2]]


def test_gpu_all_shows_a_value_only_where_there_is_one(light_notebook):
    notebook = light_notebook()
    notebook.run("import nbgpu\n%gpu_pool -n 2")
    assert notebook.run("%%gpu_all\nmine = 10 + nbgpu.worker().index").contents("execute_result") == []
    assert notebook.run("%%gpu_all\nprint(mine)").contents("execute_result") == []
    notebook.run("%%gpu_all\nmine")
    assert notebook.value("list(_)") == [10, 11]
    assert in_workers(notebook, "mine", "--on 1") == [11]


def test_each_cell_magic_can_use_another_pool(light_notebook):
    notebook = light_notebook()
    notebook.run("import nbgpu\nother = nbgpu.Pool(1)")
    notebook.run("%%gpu_setup --pool other\nbase = 100")
    notebook.run("%%gpu_map --pool other i in range(2) -o r\nbase + i")
    assert notebook.value("list(r)") == [100, 101]
    assert in_workers(notebook, "base", "--pool other") == [100]
    assert "No workers are running" in notebook.run("%gpu_pool").stdout
