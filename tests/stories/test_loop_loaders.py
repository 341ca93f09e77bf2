"""In a whole loop over a DataLoader the workers read the data set, wherever that gives the same batches."""

import pytest

from tests.kernel import wait_until
from tests.stories.libraries import needs
from tests.stories.whole_loops import nearly, start

pytestmark = needs("tqdm")

# Each sample that is read leaves a mark with its process, its parent and its index.
BEFORE = """
import io, threading
from torch.utils.data import DataLoader, Dataset, get_worker_info
from tqdm import tqdm as _tqdm
tqdm = _tqdm
random.seed(0); np.random.seed(0); torch.manual_seed(0)
g, out, total, net = torch.Generator().manual_seed(1), [], 0, nn.Linear(3, 2)
class Rows(Dataset):
    def __len__(self): return 14
    def __getitem__(self, i):
        os.mkdir(f"places/{os.getpid()}-{os.getppid()}-{i}-{time.time_ns()}.lock")
        return self.row(i), i
    def row(self, i): return X[i % 8] + i
def readers():
    "For the notebook, a loader's processes and the workers: the samples that they have read."
    found = {"notebook": [], "loader": [], "workers": []}
    for name in os.listdir("places"):
        process, parent, index = map(int, name.split("-")[:3])
        who = "notebook" if process == os.getpid() else "loader" if parent == os.getpid() else "workers"
        found[who].append(index)
    return {who: sorted(indices) for who, indices in found.items() if indices}
def ending():
    hidden = [name for name in globals() if "nbgpu_" in name or not name.isidentifier()]
    draws = random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, generator=g).item()
    return [each for each in everything() if each[0] not in ("loader", "passes")], draws, hidden
warnings.filterwarnings("ignore", "This DataLoader will create|'pin_memory'")
"""
WORK = "out.append((net(x).tolist(), y.tolist()))"
LOOP = f"for x, y in loader:\n  {WORK}"
STEPS = f"for step, (x, y) in enumerate(tqdm(loader)):\n  {WORK}\n  total += step * len(y)"
SHUFFLED = "loader = DataLoader(Rows(), 3, shuffle=True)"
IN_PROCESSES = "loader = DataLoader(Rows(), 3, shuffle=True, num_workers=2)"
ALL = list(range(14))


def compare(notebook, before, loop, options=""):
    """Run a loop plainly and mapped, compare how both end, and give who has read which samples."""
    seen = []
    for magic in ("", f"%%gpu_map --seed 0 {options}\n"):  # Without a seed, a call draws one.
        start(notebook, f"{BEFORE}\n{before}\nearlier = nbgpu.last()")
        cell = notebook.attempt(magic + loop)
        seen.append((cell.error, notebook.value("ending()")))
    assert seen[1] == nearly(seen[0]), cell.text
    assert "nbgpu: " not in cell.text.replace("nbgpu: reusing", "") and "Warning" not in cell.text
    assert notebook.value("nbgpu.last() is not earlier")
    return notebook.value("readers()")


def rows(row, *arguments):
    """Code for a loader whose data set makes each row by these lines."""
    body = row.replace("\n", "\n        ")
    made = f"loader = DataLoader(Own(), {', '.join(('3', *arguments))})"
    return f"class Own(Rows):\n    def row(self, i):\n        {body}\n{made}"


IN_THE_WORKERS = {
    "bare": (SHUFFLED, LOOP),
    "processes": (IN_PROCESSES, STEPS),
    "a bar around enumerate": (IN_PROCESSES, f"for n, (x, y) in tqdm(enumerate(loader, 5)):\n  {WORK}"),
    "a bar that is off": (SHUFFLED, f"for x, y in tqdm(loader, disable=True):\n  {WORK}"),
    "an earlier bar": (
        f"{SHUFFLED}\nbar = tqdm(loader)",
        f"for x, y in bar:\n  {WORK}\n  bar.set_postfix(n=len(out))\n  total += bar.n > 9",
    ),
    "a bar on the line before": (
        IN_PROCESSES,
        "bar = tqdm(enumerate(loader), total=len(loader))\n"
        f"with torch.no_grad():\n  for step, (x, y) in bar:\n    {WORK}",
    ),
    "made in the heading": (
        "",
        f"for x, y in DataLoader(Rows(), 4, True, generator=g, pin_memory=True):\n  {WORK}",
    ),
    "zip": (IN_PROCESSES, f"for name, (x, y) in zip('abcdefg', tqdm(loader)):\n  {WORK}\n  out.append(name)"),
    "one target": (SHUFFLED, "for pair in enumerate(loader):\n  out.append(net(pair[1][0]).tolist())"),
    "no batch size": ("loader = DataLoader(Rows(), None)", "for x, y in loader:\n  out.append(net(x) + y)"),
    "rebound targets": (SHUFFLED, "for x, y in loader:\n  x = net(x)\n  out.append(y)\n  total += x.size(0)"),
    "getitems and collate": (
        "class Many(Rows):\n  def __getitems__(self, all): return [self[i] for i in all[::-1]]\n"
        "def collate(all): return {'x': torch.stack([x for x, _ in all]), 'y': [y for _, y in all]}\n"
        "loader = DataLoader(Many(), 3, collate_fn=collate, num_workers=2)",
        "for batch in loader:\n  y = batch.pop('y')\n  out.append((net(batch['x']).tolist(), y))",
    ),
    "nbgpu's loader": ("loader = nbgpu.DataLoader(Rows(), 3, shuffle=True, num_workers=2)", LOOP),
}


@pytest.mark.parametrize("name", IN_THE_WORKERS)
def test_the_workers_read_each_sample_once(notebook, name):
    assert compare(notebook, *IN_THE_WORKERS[name]) == {"workers": ALL}


ONLY_IN_THE_WORKERS = {
    "drop_last": ("loader = DataLoader(Rows(), 4, shuffle=True, drop_last=True)", LOOP),
    "break": (SHUFFLED, f"{STEPS}\n  if step == 1: break"),
    "a break of the bookkeeping": (IN_PROCESSES, f"{LOOP}\n  if len(out) == 2: break"),
    "a collector": (
        f"{SHUFFLED}\nclass Meter:\n  sum = 0\n  def take(self, v): self.sum += v\nmeter = Meter()",
        "for x, y in loader:\n  meter.take(net(x).sum().item())",
    ),
    "a hook": (
        f"{SHUFFLED}\nseen = {{}}\ndef hook(_, x, y): seen['y'] = y.detach()\n"
        "net.register_forward_hook(hook)",
        "for x, y in loader:\n  net(x)\n  out.append(seen['y'].tolist())",
    ),
    "a caught error": (
        SHUFFLED,
        f"try:\n  for step, (x, y) in enumerate(loader):\n    x = x * f(1 / (2 - step))\n    {WORK}\n"
        "except ZeroDivisionError: out.append(x)",
    ),
}


@pytest.mark.parametrize("name", ONLY_IN_THE_WORKERS)
def test_a_loop_that_ends_early_or_is_divided_anew_is_read_in_the_workers(notebook, name):
    assert set(compare(notebook, *ONLY_IN_THE_WORKERS[name])["workers"]) > set()
    assert len(notebook.value("readers()").get("notebook", ())) <= (3 if "error" in name else 0)


SAMPLER = """
class Buckets:
    def __iter__(self):
        for first in range(0, 14, 3): yield sorted(range(first, min(first + 3, 14)), key=lambda i: KEY)
loader = DataLoader(Rows(), batch_sampler=Buckets())
"""


def test_the_notebook_reads_only_the_first_batch_of_a_sampler_that_it_does_not_know(notebook):
    assert compare(notebook, SAMPLER.replace("KEY", "-i"), LOOP) == {"notebook": ALL[:3], "workers": ALL[3:]}


def test_two_shuffled_loaders_draw_in_the_plain_order(notebook):
    before = f"{SHUFFLED}\nother = DataLoader(Rows(), 2, shuffle=True, num_workers=1)"
    found = compare(notebook, before, f"for (x, _), (_, y) in zip(loader, other):\n  {WORK}")
    assert len(found["notebook"]) == 3 and "loader" not in found


DRAWS = "return X[0] + torch.rand(3) + random.random() + np.random.rand()"
LATE = f"if i < 9: return X[0]\n{DRAWS}"
TAKEN_BACK = {  # who reads which samples in the end
    "draws": (rows(DRAWS, "shuffle=True"), "notebook", ALL),
    "draws in processes": (rows(DRAWS, "shuffle=True", "num_workers=2"), "loader", ALL),
    "draws late": (rows(LATE), "notebook", ALL[9:]),
    "draws late in processes": (rows(LATE, "num_workers=2"), "loader", ALL[9:]),
    "a generator object": (
        "rng = np.random.default_rng(0)\n" + rows("return X[0] + rng.random()"),
        "notebook",
        ALL,
    ),
    "counts": (rows("self.n = getattr(self, 'n', 0) + 1\nreturn X[0] * self.n"), "notebook", ALL),
    "changes late in processes": (
        rows("if i > 11: self.last = i\nreturn X[0] * getattr(self, 'last', 1)", "num_workers=2"),
        "loader",
        ALL[12:],
    ),
    "cannot travel": (f"{SHUFFLED}\nloader.dataset.lock = threading.Lock()", "notebook", ALL),
    "cannot be rebuilt": (
        "class Own(Rows):\n  def __reduce__(self): return int, ('x',)\nloader = DataLoader(Own(), 3)",
        "notebook",
        ALL,
    ),
    "asks for its process": (rows("return X[get_worker_info().id]", "num_workers=2"), "loader", ALL),
    "a sampler that draws": (SAMPLER.replace("KEY", "random.random()"), "notebook", ALL),
    "worker_init_fn": (rows("return X[0]", "num_workers=1", "worker_init_fn=abs"), "loader", ALL),
    "many objects": (f"{SHUFFLED}\nloader.dataset.table = [[n] for n in range(100_000)]", "notebook", ALL),
}


@pytest.mark.parametrize("name", TAKEN_BACK)
def test_the_notebook_reads_from_where_the_workers_batches_would_differ(notebook, name):
    before, who, samples = TAKEN_BACK[name]
    found = compare(notebook, before, STEPS, "--strict")
    assert found.pop(who) == samples and set(found) <= {"workers"}


def test_a_batch_that_zip_drops_draws_as_in_the_plain_loop(notebook):
    loop = f"for (x, y), n in zip(loader, range(4)):\n  {WORK}"
    assert compare(notebook, rows(LATE), loop)["notebook"] == ALL[9:]


@pytest.mark.parametrize("items", ["(each for each in loader)", "enumerate(map(list, loader))"])
def test_other_code_gets_real_batches(notebook, items):
    loop = f"for batch in {items}:\n  out.append(f(len(batch)))"
    assert compare(notebook, SHUFFLED, loop) == {"notebook": ALL}


def test_a_data_set_in_a_module_draws_from_its_generator_as_in_the_plain_loop(notebook, write):
    write(
        "noisy",
        "import random, torch\nrng = random.Random()\nclass Noise:\n  def __len__(self): return 8\n"
        "  def __getitem__(self, i): return torch.ones(3) * rng.random(), i",
    )
    compare(notebook, "import noisy\nnoisy.rng.seed(0)\nloader = DataLoader(noisy.Noise(), 3)", LOOP)


@pytest.mark.parametrize("first", ["None", "random.Random(1)"])
def test_a_data_set_draws_from_a_librarys_generator_as_in_the_plain_loop(notebook, first):
    name, site = f"augment_{len(first)}", notebook.folder / "site-packages"
    site.mkdir()
    (site / f"{name}.py").write_text(f"""import random
rng = {first}
def noise():
    global rng
    rng = rng or random.Random(1)
    return rng.random()""")
    before = f"sys.path.append({str(site)!r})\nimport {name}\n{name}.noise(), {name}.rng.seed(0)\n"
    for _ in range(2):
        compare(notebook, before + rows(f"return X[0] + {name}.noise()"), LOOP)


def test_a_checkpoint_has_the_notebook_read(notebook):
    assert compare(notebook, SHUFFLED, LOOP, "--checkpoint saved") == {"notebook": ALL}


@pytest.mark.libraries
@pytest.mark.parametrize("step", ["optimizer.step()", "train()"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_training_loop_runs_plainly_and_says_why(notebook, step, workers):
    loader = rows(DRAWS if workers else "return X[i % 8]", "shuffle=True", f"num_workers={workers}")
    before = (
        f"{BEFORE}\n{loader}\n"
        "optimizer = torch.optim.SGD(net.parameters(), 0.1)\ndef train(): optimizer.step()"
    )
    loop = f"for x, y in tqdm(loader):\n  nn.functional.dropout(net(x)).sum().backward()\n  {step}"
    start(notebook, before)
    notebook.run(loop)
    expected = notebook.value("ending()")
    start(notebook, before)
    text = notebook.run(f"%%gpu_map\n{loop}").text
    assert notebook.value("ending()") == nearly(expected)
    assert text.count("nbgpu: ") == 1 and "`optimizer` trains a model" in text


def test_an_error_of_the_data_set_is_the_plain_loops(notebook):
    before = rows("return X[0] * (1 / (i - 7))")
    compare(notebook, before, LOOP)
    start(notebook, f"{BEFORE}\n{before}")
    cell = notebook.fail(f"%%gpu_map\n{LOOP}")
    assert cell.error == "ZeroDivisionError" and "1 / (i - 7)" in cell.traceback.replace("\n", "")


FAILING = "for step, (x, y) in enumerate(tqdm(loader)):\n  check(step)\n  " + WORK
CHECK = """
def check(step):
    os.mkdir(f"pass-{step}-{time.time_ns()}.lock")
    assert step != 3 or os.path.exists("mended")
"""


@pytest.mark.parametrize(
    "loader",
    [rows("return X[i % 8]"), rows(LATE.replace("9", "3")), rows(DRAWS)],
    ids=["workers", "both", "notebook"],
)
@pytest.mark.parametrize("first_line", ["", "out = []\n"])
def test_a_resumed_loop_runs_no_finished_pass_again(notebook, loader, first_line):
    start(notebook, f"{BEFORE}\n{loader}\ndef check(step): pass")
    notebook.run(f"torch.manual_seed(0); random.seed(0); np.random.seed(0)\n{FAILING}")
    expected = notebook.value("out, x.tolist()")
    start(notebook, f"{BEFORE}\n{loader}\n{CHECK}")
    cell = f"torch.manual_seed(0); random.seed(0); np.random.seed(0)\n{first_line}{FAILING}"
    assert notebook.fail(f"%%gpu_map\n{cell}").error == "AssertionError"
    assert notebook.value("step, y.tolist(), len(out)") == (2, [6, 7, 8], 3)
    finished = sorted(notebook.folder.glob("pass-[012]-*"))
    (notebook.folder / "mended").touch()
    assert "nbgpu: " not in notebook.run(f"%%gpu_map --resume\n{cell}").text
    assert notebook.value("out, x.tolist()") == nearly(expected)
    assert sorted(notebook.folder.glob("pass-[012]-*")) == finished


def test_a_checkpoint_that_is_added_on_resuming_is_refused_and_the_advice_works(notebook):
    start(notebook, f"{BEFORE}\nloader = DataLoader(Rows(), 3)\n{CHECK}")
    notebook.fail(f"%%gpu_map\n{FAILING}")
    (notebook.folder / "mended").touch()
    assert "the earlier options" in notebook.fail(f"%%gpu_map --resume --checkpoint saved\n{FAILING}").message
    notebook.run(f"%%gpu_map --resume\n{FAILING}")
    assert notebook.value("[i for _, y in out for i in y]") == ALL


def test_a_stopped_loop_has_its_latest_batch_and_goes_on(notebook, marks):
    start(notebook, f"{BEFORE}\nloader = DataLoader(Rows(), 3, num_workers=2)")
    notebook.run(
        "def wait(step):\n  while step == 2 and not os.path.exists('mark-go.lock'): time.sleep(0.01)"
    )
    loop = f"for step, (x, y) in enumerate(loader):\n  wait(step)\n  {WORK}\n  print(len(out))"
    cell = notebook.start(f"%%gpu_map\n{loop}")
    notebook.wait_for(lambda: "2\n" in cell.stdout)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert notebook.value("step, y.tolist()") == (1, [3, 4, 5])
    marks.set("go")
    notebook.run(f"%%gpu_map --resume\n{loop}")
    assert notebook.value("[i for _, y in out for i in y]") == ALL and "notebook" not in notebook.value(
        "readers()"
    )


@pytest.mark.parametrize("ending", ["pass", "if step == 1: break"])
@pytest.mark.parametrize("row", ["return X[get_worker_info().id]", "return X[0] * torch.initial_seed()"])
def test_no_process_of_a_loader_outlives_the_loop(notebook, row, ending):
    compare(notebook, rows(row, "num_workers=2"), f"{STEPS}\n  {ending}")
    wait_until(lambda: not notebook.value("len(__import__('multiprocessing').active_children())"), 10)


def test_an_iterator_that_outlives_the_loop_keeps_the_rest_of_its_batches(notebook):
    loop = f"batches = enumerate(loader)\nfor n, (x, y) in batches:\n  {WORK}\n  if n == 1: break"
    seen = []
    for magic in ("", "%%gpu_map\n"):
        start(notebook, f"{BEFORE}\n{rows(DRAWS, 'shuffle=True', 'num_workers=2')}")
        notebook.run(magic + loop)
        seen.append(notebook.value("out, shown(list(batches))"))
    assert seen[1] == nearly(seen[0])


def test_the_results_name_the_loops_own_targets(notebook):
    compare(notebook, SHUFFLED, STEPS, "-o passes")
    table = notebook.value("passes._repr_html_()")
    assert "batch 4 of Rows(14)" in table and "(x, y)" not in table


def test_the_debugger_reads_the_batch_of_a_failed_pass(notebook):
    start(notebook, f"{BEFORE}\n{SHUFFLED}\n{CHECK}")
    assert "batch 3 of Rows(14)" in notebook.fail(f"%%gpu_map\n{FAILING}").traceback
    (notebook.folder / "mended").touch()
    assert "item 3 ran to its end" in notebook.run("%gpu_debug").stdout
    assert notebook.value("ending()[-1]") == []


def test_explain_says_who_reads(notebook):
    start(notebook, f"{BEFORE}\n{SHUFFLED}")
    assert "The workers read the batches of `loader`" in notebook.run(f"%%gpu_map --explain\n{STEPS}").text
    assert notebook.value("readers()") == {}


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches_go_to_a_model_on_the_gpu(notebook, workers):
    before = f"loader = DataLoader(Rows(), 3, True, pin_memory=True, num_workers={workers})\nnet.cuda()"
    loop = "for x, y in tqdm(loader):\n  out.append((x.is_pinned(), net(x.cuda(non_blocking=True)).tolist()))"
    assert compare(notebook, before, loop) == {"workers": ALL}
