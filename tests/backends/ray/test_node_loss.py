"""A node goes away in the middle of a map."""

import contextlib

import psutil

from tests.kernel import wait_until

# Each worker finishes an item and stops in its next, until the test opens the gate.
MAP = """%%gpu_map i in range(12) -o r
node, mine = os.environ["NODE"], f"{folder}/{os.getpid()}"
with open(f"{folder}/runs", "a") as runs:
    print(i, node, file=runs)
while os.path.exists(mine) and not os.path.exists(f"{folder}/gate"):
    time.sleep(0.01)
open(mine, "w").close()
i * factor, node"""


def lose_during_a_map(notebook, cluster, node, folder):
    """The items that the node had finished, and was running."""
    notebook.run("%%gpu_setup\nfactor = 10")
    notebook.run(f"folder = {str(folder)!r}")
    (folder / "runs").touch()
    cell = notebook.start(MAP)
    wait_until(lambda: len(runs(folder)) == 8)
    lose(cluster, node)
    (folder / "gate").touch()
    assert notebook.finish(cell).error is None, cell.traceback
    return [item for item, node in runs(folder) if node == "doomed"][:2]


def lose(cluster, node):
    """Removing a node ends only Ray's own processes there. Its workers would go on for a moment."""
    (raylet,) = node.all_processes["raylet"]
    processes = psutil.Process(raylet.process.pid).children(recursive=True)
    cluster.remove_node(node, allow_graceful=False)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def runs(folder):
    return [(int(item), node) for item, node in map(str.split, (folder / "runs").read_text().splitlines())]


def test_its_worker_starts_again_elsewhere_and_replays_the_setup(bare_notebook, cluster, add_node, tmp_path):
    notebook, doomed = bare_notebook, add_node("doomed")
    notebook.run("%gpu_pool --ray auto")
    add_node("spare")
    finished, running = lose_during_a_map(notebook, cluster, doomed, tmp_path)

    values, nodes = zip(*notebook.value("list(r)"), strict=True)
    assert values == tuple(range(0, 120, 10))
    assert [item for item, node in enumerate(nodes) if node == "doomed"] == [finished]
    assert sorted(item for item, _ in runs(tmp_path)) == sorted([*range(12), running])
    notebook.run("%%gpu_all -o r\nos.environ['NODE'], factor")
    assert sorted(notebook.value("list(r)")) == [("head", 10), ("second", 10), ("second", 10), ("spare", 10)]


def test_without_room_the_others_go_on_and_a_restart_takes_what_is_left(
    bare_notebook, cluster, add_node, tmp_path
):
    notebook, doomed = bare_notebook, add_node("doomed")
    notebook.run("%gpu_pool --ray auto")
    lose_during_a_map(notebook, cluster, doomed, tmp_path)
    assert [value for value, _ in notebook.value("list(r)")] == list(range(0, 120, 10))

    notebook.run("stream = nbgpu.imap(abs, range(5000))\nnext(stream)")
    error = notebook.fail("%%gpu_all\nfactor")
    assert "has no free GPU for it" in error.message and "%gpu_pool restart" in error.message
    assert notebook.value("sum(stream)") == sum(range(5000))

    notebook.run("%gpu_pool restart")
    notebook.run("%%gpu_all -o r\nfactor")
    assert notebook.value("list(r)") == [10, 10, 10]


def test_an_item_that_kills_its_actor_fails_alone(bare_notebook):
    bare_notebook.run("%gpu_pool --ray auto -n 1")
    bare_notebook.run(
        """%%gpu_map i in range(3) -o r --keep-going --timeout 200
import psutil
if i == 1:
    next(each for each in psutil.Process().parents() if each.cmdline()[0].startswith("ray::")).kill()
    time.sleep(200)
i"""
    )
    assert bare_notebook.value("r.completed") == {0: 0, 2: 2}
    assert "was lost with its Ray actor" in bare_notebook.value("str(r.errors[1])")
