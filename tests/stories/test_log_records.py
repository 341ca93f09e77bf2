"""The notebook's log handlers get the items' records, once each."""

import pytest

from tests.kernel import wait_until
from tests.stories.libraries import needs, own_kernel

RESET = """
import logging
for name in ("", "exp", "exp.fold"):
    log = logging.getLogger(name)
    log.handlers, log.filters, log.propagate = [], [], True
    log.setLevel("NOTSET" if name else "WARNING")
log = logging.getLogger("exp")
log.setLevel("INFO")

class Kept(logging.Handler):
    def emit(self, record):
        records.append(record)
records = []
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, pool_options):
    yield from own_kernel(tmp_path_factory.mktemp("logging"), pool_options)


@pytest.fixture
def notebook(kernel):
    kernel.run(RESET)
    return kernel


def lines(notebook, file):
    return sorted((notebook.folder / file).read_text().splitlines())


def test_a_file_and_the_cell_each_get_a_record_once_in_their_own_format(notebook):
    notebook.run("""
file, console = logging.FileHandler("train.log"), logging.StreamHandler(sys.stdout)
file.setFormatter(logging.Formatter("{name} {levelname} {message}", style="{"))
console.setFormatter(logging.Formatter("! %(message)s"))
console.setLevel("WARNING")
log.addHandler(file)
logging.root.addHandler(console)""")
    cell = notebook.run("""%%gpu_map j in range(2) -o r
fold = logging.getLogger("exp.fold")
fold.debug("unseen")
fold.info("fold %d", j)
if j:
    print("before")
    fold.warning("diverged")
    print("after")""")
    assert lines(notebook, "train.log") == [
        "exp.fold INFO fold 0",
        "exp.fold INFO fold 1",
        "exp.fold WARNING diverged",
    ]
    assert cell.text == "[item 1] before\n[item 1] ! diverged\n[item 1] after\n"


def test_a_custom_handler_gets_the_exception_and_the_extras(notebook):
    notebook.run("""
import threading
log.addHandler(Kept())
def train(j):
    try:
        {}["lr"]
    except KeyError:
        log.exception("no rate in %s", [j], extra={"scores": [0.5], "lock": threading.Lock()})
nbgpu.map(train, [3])
[record] = records""")
    seen = "record.getMessage(), record.scores, record.funcName, record.exc_info[0] is KeyError"
    assert notebook.value(seen) == ("no rate in [3]", [0.5], "train", True)
    assert "lock" in notebook.value("record.lock")
    text = notebook.value("logging.Formatter().format(record)")
    assert "in train" in text and text.endswith("KeyError: 'lr'")


def test_filters_and_propagation_are_the_notebooks(notebook):
    cell = notebook.run("""
logging.basicConfig(filename="root.log", format="%(message)s")
log.addHandler(Kept())
log.addFilter(lambda record: record.args != (1,))
log.propagate = False
r = nbgpu.map(lambda j: (log.info("%d", j), logging.error("root %d", j)), range(3))""")
    assert notebook.value("sorted(record.getMessage() for record in records)") == ["0", "2"]
    assert lines(notebook, "root.log") == ["root 0", "root 1", "root 2"]
    assert cell.text == ""


def test_printing_goes_back_to_the_cell_when_the_handler_is_removed(notebook):
    notebook.run("log.addHandler(Kept())\nr = nbgpu.map(log.info, ['kept'])\nlog.handlers.clear()")
    assert notebook.run("r = nbgpu.map(log.info, ['shown'])").stderr == "[item 0] shown\n"
    assert notebook.value("[record.msg for record in records]") == ["kept"]


def test_what_a_handler_prints_is_under_the_calling_cell_and_its_failure_spares_the_call(notebook):
    notebook.run("""
class Loud(logging.Handler):
    def emit(self, record):
        print(1 / int(record.msg))
log.addHandler(Loud())""")
    cell = notebook.run("r = nbgpu.map(lambda j: log.info(str(j)) or j, [0, 2])")
    assert cell.stdout == "0.5\n" and "ZeroDivisionError" in cell.stderr
    assert notebook.value("list(r)") == [0, 2]


def test_records_arrive_while_a_quiet_item_runs_and_survive_its_crash(notebook):
    notebook.run("import time\nlog.addHandler(logging.FileHandler('live.log'))")
    cell = notebook.start("""%%gpu_map j in [0] -o r --quiet
log.info("started")
while not os.path.exists("go"):
    time.sleep(0.01)
log.info("the last words")
os._exit(1)""")
    wait_until(lambda: lines(notebook, "live.log") == ["started"])
    (notebook.folder / "go").touch()
    assert notebook.finish(cell).error == "WorkerDied"
    assert lines(notebook, "live.log") == ["started", "the last words"]


def test_a_future_has_logged_by_the_time_it_has_a_result(notebook):
    notebook.run("log.addHandler(Kept())")
    notebook.run("job = nbgpu.default_pool().submit(log.info, 'done')")
    assert notebook.value("job.result(), len(records)") == (None, 1)


def test_a_module_that_adds_its_handlers_in_every_process_logs_once(notebook):
    (notebook.folder / "project.py").write_text("""
import logging
log = logging.getLogger("project")
log.addHandler(logging.FileHandler("project.log"))
log.addHandler(logging.StreamHandler())
def train(j): log.warning("fold %d", j)
""")
    cell = notebook.run("import project\nr = nbgpu.map(project.train, range(2))")
    assert lines(notebook, "project.log") == ["fold 0", "fold 1"]
    assert sorted(cell.text.splitlines()) == ["[item 0] fold 0", "[item 1] fold 1"]


def test_an_items_own_handler_gets_its_records_too(notebook):
    notebook.run("import io\nlog.addHandler(Kept())")
    notebook.run("""%%gpu_map j in range(2) -o r
log.addHandler(own := logging.StreamHandler(io.StringIO()))
log.info(j)
log.removeHandler(own)
own.stream.getvalue()""")
    assert notebook.value("list(r), len(records)") == (["0\n", "1\n"], 2)


@pytest.mark.libraries
@needs("optuna")
def test_a_librarys_records_go_where_the_notebook_has_sent_them(notebook):
    notebook.run("import optuna\ndef make(name): optuna.create_study(study_name=name)")
    assert notebook.run("r = nbgpu.map(make, ['printed'])").stderr.count("printed") == 1
    cell = notebook.run("""
logging.basicConfig(filename="optuna.log", format="%(name)s")
optuna.logging.enable_propagation()
optuna.logging.disable_default_handler()
r = nbgpu.map(make, ["filed"])""")
    assert lines(notebook, "optuna.log") == ["optuna.storages._in_memory"] and cell.text == ""


def test_the_level_of_a_librarys_logger_follows_the_notebooks(notebook):
    notebook.run("""
import asyncio
def level(j):
    return logging.getLogger("asyncio").level
logging.getLogger("asyncio").setLevel("ERROR")
quiet = nbgpu.map(level, range(4))
logging.getLogger("asyncio").setLevel("NOTSET")""")
    assert notebook.value("list(quiet), list(nbgpu.map(level, range(4)))") == ([40] * 4, [0] * 4)
