"""`%load_ext nbgpu` has the notebook's libraries imported for the workers, meanwhile and once."""

import os
import sys

import pytest

from tests.kernel import Notebook, wait_until
from tests.stories import inside

pytestmark = [
    pytest.mark.local,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers"),
]

NOTING = """
import os
PID, MODE = os.getpid(), os.environ.get("MODE")
with open(os.path.join(os.path.dirname(__file__), f"{__name__}.lock"), "a") as file:
    file.write(f"{PID}\\n")
"""


class Site:
    """Made-up libraries, each of which notes the processes that import it."""

    def __init__(self, folder):
        self.folder = folder / "site-packages"
        self.folder.mkdir()

    def install(self, name, text=""):
        (self.folder / f"{name}.py").write_text(NOTING + text)

    def importers(self, name):
        return list(map(int, (self.folder / f"{name}.lock").read_text().split()))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("imports"))
    kernel.site = Site(kernel.folder)
    kernel.run(f"import importlib, os, sys, nbgpu\nsys.path.append({str(kernel.site.folder)!r})")
    kernel.run("%gpu_pool -n 2")
    yield kernel
    kernel.close()


def use(kernel, name, text="", before=""):
    """Install a library, import it in the notebook, and have new workers."""
    kernel.site.install(name, text)
    kernel.run(f"importlib.invalidate_caches()\n{before}\nimport {name}")
    kernel.run("%gpu_pool restart")


def in_workers(kernel, expression):
    return kernel.value(f"set(nbgpu.map(lambda i: ({expression}), range(4), quiet=True))")


def test_a_library_is_imported_before_the_first_call_and_once_for_all_workers(new_notebook, tmp_path):
    (site := Site(tmp_path)).install("heavy")
    notebook = new_notebook(PYTHONDONTWRITEBYTECODE="1")
    notebook.run(f"import nbgpu, os, sys\nsys.path.append({str(site.folder)!r})\nimport heavy")
    wait_until(lambda: len(site.importers("heavy")) == 2)
    notebook.run("%gpu_pool -n 3")
    assert in_workers(notebook, "heavy.PID") == {site.importers("heavy")[1]}
    assert len(site.importers("heavy")) == 2

    notebook.run("%gpu_pool stop")
    wait_until(lambda: not notebook.descendants())


def test_with_spawn_nothing_starts(new_notebook):
    notebook = new_notebook(NBGPU_START="spawn")
    notebook.run("import numpy")
    assert not notebook.descendants()


def test_a_variable_that_is_set_after_the_extension_is_loaded_reaches_the_template(new_notebook):
    notebook = new_notebook(PYTHONHASHSEED=None, TORCH_LOGS=None)
    notebook.run("import nbgpu, os\nos.environ['PYTHONHASHSEED'] = '0'\nos.environ['TORCH_LOGS'] = '+dynamo'")
    notebook.run("import logging, sys, torch")
    has_logs = "torch._logging._internal.log_state.log_qname_to_level.get('torch._dynamo')"
    assert in_workers(notebook, f"sys.flags.hash_randomization, {has_logs}") == {(0, 10)}


def test_an_import_sees_the_variables_that_the_notebooks_saw(kernel):
    kernel.site.install("first"), kernel.site.install("second")
    kernel.run("""importlib.invalidate_caches()
os.environ["MODE"] = "a"; import first
os.environ["MODE"] = "b"; import second
del os.environ["MODE"]
%gpu_pool restart""")
    found = in_workers(kernel, "first.MODE, second.MODE, os.environ.get('MODE'), first.PID == os.getpid()")
    assert found == {("a", "b", None, False)}


def test_an_import_finds_a_kernels_shell(kernel):
    use(
        kernel,
        "showy",
        "import IPython\nSHELL = IPython.get_ipython()\nKERNEL = 'IPKernelApp' in SHELL.config",
    )
    found = in_workers(kernel, "showy.PID == os.getpid(), showy.SHELL is get_ipython(), showy.KERNEL")
    assert found == {(False, True, True)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "threaded",
            "import threading, time\nthreading.Thread(target=time.sleep, args=[999], daemon=True).start()",
        ),
        (
            "native",
            "from ctypes import *\nc = CDLL(None)\nc.pthread_create(byref(c_ulong()), None, c.pause, None)",
        ),
        ("reading", "HELD = open(__file__)"),
        ("crashing", "import nbgpu\nif not nbgpu.worker() and os.getppid() != {kernel_parent}: os._exit(1)"),
        ("raising", "import nbgpu\nassert nbgpu.worker() or os.getppid() == {kernel_parent}"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_a_library_that_does_not_bear_a_fork_is_imported_by_each_worker(kernel, name, text):
    kernel.site.install(f"after_{name}")
    kernel.site.install(f"with_{name}", f"import {name}")
    kernel.site.install(name, text.format(kernel_parent=os.getpid()))
    kernel.run(f"importlib.invalidate_caches()\nimport {name}, with_{name}, after_{name}\n%gpu_pool restart")
    own = f"[each.PID == os.getpid() for each in ({name}, with_{name}, after_{name})]"
    assert in_workers(kernel, f"*{own},") == {(True, True, False)}


def test_a_librarys_generator_is_each_workers_own_unless_the_library_has_seeded_it(kernel):
    text = """import numpy, random
fresh = [random.Random(), numpy.random.default_rng(), numpy.random.RandomState()]
seeded = [random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)]"""
    use(kernel, "drawing", text)
    draws = "[[each.random() for each in part] for part in (drawing.fresh, drawing.seeded)]"
    kernel.run(f"r = nbgpu.map(lambda i: (drawing.PID == os.getpid(), {draws}), range(3), isolate=True)")
    own, fresh, seeded = zip(*((a, *b) for a, b in kernel.value("list(r)")), strict=True)
    assert not any(own) and len({number for each in fresh for number in each}) == 9
    assert list(seeded) == [kernel.value("[each.random() for each in drawing.seeded]")] * 3


def test_the_users_own_module_is_not_imported_ahead_even_by_a_library(kernel):
    (kernel.folder / "mine.py").write_text("import os\nPID = os.getpid()")
    use(kernel, "plugged", "import mine", before=f"sys.path.append({str(kernel.folder)!r})")
    assert in_workers(kernel, "plugged.mine.PID == os.getpid()") == {True}


def test_a_library_that_is_upgraded_and_imported_again_is_so_for_the_workers_too(kernel):
    use(kernel, "upgraded", "def version(): return 1")
    assert in_workers(kernel, "upgraded.version()") == {1}
    kernel.site.install("upgraded", "def version(): return 222")
    kernel.run("del sys.modules['upgraded']\nimport upgraded\n%gpu_pool restart")
    assert in_workers(kernel, "upgraded.version(), upgraded.PID == os.getpid()") == {(222, False)}


@pytest.mark.parametrize("magic", ["gpu_setup", "gpu_all"])
def test_a_cell_that_sets_a_variable_before_an_import_takes_effect(kernel, magic):
    name = f"set_by_{magic}"
    use(kernel, name)
    assert in_workers(kernel, f"{name}.MODE") == {None}
    kernel.run(f"%%{magic}\nos.environ['MODE'] = 'own'\nimport {name}")
    assert in_workers(kernel, f"{name}.MODE") == {"own"}
    kernel.run(inside.FORGET_WHAT_LASTS)


def test_workers_still_start_after_the_process_that_they_were_forked_from_is_killed(kernel):
    use(kernel, "orphaned")
    (importer,) = (each for each in kernel.descendants() if each.pid == kernel.site.importers("orphaned")[1])
    importer.kill()
    wait_until(lambda: not importer.is_running())
    kernel.run("%gpu_pool restart")
    assert in_workers(kernel, "orphaned.PID == os.getpid()") == {True}


@pytest.mark.slow
def test_real_libraries_behave_as_if_the_worker_had_imported_them(new_notebook):
    notebook = new_notebook()
    notebook.run("""import matplotlib.pyplot as plt, nbgpu, pandas, sklearn.linear_model, sys, transformers
from tqdm.auto import tqdm
pandas.options.display.width = 33
transformers.logging.set_verbosity_info()""")
    notebook.run("%gpu_pool -n 1")
    wait_until(
        lambda: (
            notebook.run("%gpu_pool restart") and in_workers(notebook, "'tqdm.auto' in sys.modules") == {True}
        )
    )
    cell = notebook.run("""%%gpu_map --strict
seen = []
for k in range(2):
    plt.plot(list(tqdm(range(3), desc="inner"))); plt.show()
    transformers.logging.get_logger("transformers.any").info("said once")
    seen.append((pandas.get_option("display.width"), "sklearn.linear_model" in sys.modules))""")
    assert notebook.value("seen") == [(33, True)] * 2
    assert sum("image/png" in each for each in cell.displays) == 2
    assert cell.text.count("said once") == 2 and "inner: 100%" in cell.text
