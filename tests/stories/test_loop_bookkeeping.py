"""A bare %%gpu_map above a loop leaves the notebook as the plain loop would."""

import pytest

from tests.stories.libraries import names_of
from tests.stories.whole_loops import like_the_plain_loop, start

PANDAS = "import pandas as pd\ndf = pd.DataFrame({'text': ['a', 'bb', 'ccc'], 'n': [1, 2, 3]})"
PYPLOT = "import matplotlib.pyplot as plt"

# By name: what comes before, the loop, and what to compare.
COLLECTING = {
    "appends and sums": (
        "",
        "out, total, seen = [], 0, set()\nfor i in range(9):\n  y = f(i)\n"
        "  out.append(y); total += y; seen.add(y % 3)",
        "out, total, sorted(seen), i, y",
    ),
    "items and attributes": (
        "class Box: pass\nbox, table, grid = Box(), {}, np.zeros((3, 2))",
        "for i in range(3):\n  table[i], box.last = f(i), f(i + 1)\n  grid[i, :1] = f(i)\n"
        "  grid[i][1] += f(2)",
        "table, box.last, grid.tolist()",
    ),
    "best so far": (
        "best = -1",
        "for i in (1, 5, 2):\n  net = make(i)\n  if f(i) > best:\n    best, winner = f(i), net",
        "best, listed(winner[0].weight), listed(net[0].weight)",
    ),
    "a growing frame": (
        PANDAS,
        "for i in range(3):\n  df = pd.concat([df, pd.DataFrame({'n': [f(i)]})], ignore_index=True)",
        "df.n.tolist()",
    ),
    "a new column while going through the rows": (
        PANDAS,
        "for at, row in df.iterrows():\n  df.loc[at, 'y'] = f(row['n'])",
        "df.y.tolist()",
    ),
    "a new column from another": (
        PANDAS,
        "for i in range(len(df)):\n  n = df.loc[i, 'n']\n  df.loc[i, 'y'] = f(n)",
        "df.y.tolist()",
    ),
    "out-of-fold predictions in the frame itself": (
        f"{PANDAS}\ndef fit(n): return n.sum()",
        "for k in (1, 2, 3):\n  train = df[df.n != k].reset_index(drop=True)\n  held = df[df.n == k]\n"
        "  model = fit(train['n'])\n  df.loc[held.index, 'oof'] = f(held.n) * model",
        "df.oof.tolist(), train.oof.tolist(), model.item()",
    ),
    "folds of the frame that is written to": (
        f"{PANDAS}\nfrom sklearn.model_selection import KFold",
        "for a, b in KFold(3).split(df):\n  y = f(df.loc[a, 'n']).sum()\n  df.loc[b, 'oof'] = y",
        "df.oof.tolist()",
    ),
    "a heap": ("import heapq\nheap = []", "for i in (2, 0, 1):\n  heapq.heappush(heap, f(i))", "heap"),
    "each value replaced": ("d = {'a': 1, 'b': 2}", "for k in d:\n  d[k] = f(d[k])", "d"),
    "each element replaced": ("xs = [1, 2, 3]", "for i, x in enumerate(xs):\n  xs[i] = f(x)", "xs"),
    "skipping what is done": (
        "done = {1: 'earlier'}",
        "for i in range(4):\n  if i in done:\n    continue\n  done[i] = f(i)",
        "done",
    ),
    "lists in a dict": (
        "groups, other = {}, {0: [], 1: []}",
        "for i in range(5):\n  groups.setdefault(i % 2, []).append(f(i))\n  own = other[i % 2]\n"
        "  own.append(f(i))",
        "groups, other",
    ),
    "a generator to extend with": (
        "out = []",
        "for i in range(3):\n  out.extend(f(j) for j in range(i))",
        "out",
    ),
    "a meter": (
        "class Meter:\n  total = 0\n  def update(self, x): self.total += x\nmeter = Meter()",
        "for i in range(4):\n  meter.update(f(i))",
        "meter.total",
    ),
    "a tensor changed in place": (
        "sums = torch.zeros(3)",
        "for row in X:\n  sums.add_(f(row))",
        "listed(sums)",
    ),
    "a function that reads both sides": (
        "out = []\ndef report(): return scale * sum(out)",
        "for i in range(3):\n  scale = f(i)\n  out.append(f(scale))\n  said = report()",
        "said",
    ),
    "a call only where the test holds": (
        "best = 0\ndef save(i): open(f'{i}.model', 'w').close(); return i\n"
        "for n in os.listdir(): n.endswith('model') and os.remove(n)",
        "for i in (2, 1, 3, 0):\n  y = f(i)\n  if y > best:\n    best, saved = y, save(i)",
        "saved, sorted(n for n in os.listdir() if n.endswith('model'))",
    ),
    "a handler for the bookkeeping": (
        "counts = {}",
        "for i in range(6):\n  k = f(i) % 3\n  try: counts[k] += 1\n  except KeyError: counts[k] = 1",
        "counts",
    ),
    "a handler for the work": (
        "out, bad = [], []",
        "for i in range(3):\n  try: out.append(1 // (f(i) - 2))\n"
        "  except ZeroDivisionError as e: bad.append((i, str(e)))",
        "out, bad",
    ),
}
IDENTITY = {
    "changed after it was appended": (
        "rows = []",
        "for i in range(3):\n  row = {'a': [f(i)]}\n  rows.append(row)\n  row['b'] = f(i)\n"
        "  row['a'].append(0)",
        "rows, row is rows[-1]",
    ),
    "changed after it was read": (
        "total, table, text = np.zeros(2), np.zeros((3, 2)), __import__('io').StringIO()",
        "for i in range(3):\n  v = np.full(2, f(i))\n  total += v\n  table[i] = v\n"
        "  print(v, file=text)\n  v *= 10",
        "total.tolist(), table.tolist(), text.getvalue(), v.tolist()",
    ),
    "read through the list in between": (
        "rows, seen = [], []",
        "for i in range(3):\n  row = [f(i)]\n  rows.append(row)\n  row.append(1)\n"
        "  seen.append(len(rows[-1]))\n  row.append(2)",
        "rows, seen",
    ),
    "one buffer appended twice": (
        "out = []",
        "for i in range(2):\n  v = torch.zeros(2)\n  for j in range(2):\n    v += f(j)\n    out.append(v)",
        "listed(torch.stack(out)), out[0] is out[1], out[1] is out[2]",
    ),
    "a model under two names": (
        "nets = {}",
        "for s in range(2):\n  nets[s] = net = make(s)",
        "listed(nets[1][0].weight), net is nets[1]",
    ),
    "a model stored and then trained": (
        "nets = []",
        "for s in range(2):\n  net = make(s)\n  nets.append(net)\n"
        "  opt = torch.optim.SGD(net.parameters(), 0.1)\n"
        "  net(X).square().sum().backward(); opt.step()",
        "[listed(n[2].weight) + listed(n[2].weight.grad) for n in nets], "
        "opt.param_groups[0]['params'][0] is net[0].weight",
    ),
    "the notebook's own objects": (
        "pool, out = {'a': [1], 'b': [2]}, []\ndef pick(k): return pool[k]",
        "for k in 'ab':\n  out.append({'found': pick(k)})",
        "[each['found'] is pool[k] for each, k in zip(out, 'ab')]",
    ),
    "items changed in place": (
        "records = [{'x': i, 'tags': []} for i in range(3)]\nfirst, tags = records[0], records[0]['tags']",
        "for record in records:\n  record['y'] = f(record['x'])\n  record['tags'].append('done')",
        "records, records[0] is first, first['tags'] is tags, record is records[-1]",
    ),
    "rows changed in place": ("A = np.ones((3, 2))", "for row in A:\n  row *= f(2)", "A.tolist()"),
    "frames changed in place": (
        f"{PANDAS}\nframes = [df, df.copy()]",
        "for frame in frames:\n  frame['y'] = f(frame.n)",
        "[frame.y.tolist() for frame in frames], frames[0] is df",
    ),
    "functions that read globals late": (
        "later = []",
        "for i in range(3):\n  y = f(i)\n  def get(): return y\n  later.append((get, lambda i=i: i))",
        "[(one(), other()) for one, other in later]",
    ),
    "instances of the notebook's classes": (
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass Run:\n  y: int\nruns = []",
        "for i in range(2):\n  run = Run(f(i))\n  runs.append(run)\n  run.y += 1",
        "runs == [Run(2), Run(3)]",
    ),
}
CONTROL = {
    "continue, break and else": (
        "out = []",
        "for i in range(30):\n  if f(i) == 2: continue\n  y = f(i)\n  if y > 20: break\n  out.append(y)\n"
        "else:\n  out.append('else')",
        "out, i, y",
    ),
    "else without a break": (
        "out = []",
        "for i in range(3):\n  if f(i) > 9: break\nelse:\n  out.append(i)",
        "out",
    ),
    "a break that the bookkeeping decides": (
        "out = []",
        "for i in range(50):\n  a = f(i)\n  if len(out) == 3: break\n  b = f(a)\n  out.append(b)",
        "out, i, a, b",
    ),
    "a continue that the bookkeeping decides": (
        "seen, out = set(), []",
        "for i in range(8):\n  y = f(i) % 4\n  if y in seen: continue\n  seen.add(y)\n  last = i\n"
        "  out.append(i)",
        "out, last",
    ),
    "a failure after the break": ("", "for i in (1, 2, 0):\n  if f(6 // i) < 11: break", "i"),
    "an endless input": (
        "import itertools\nout = []",
        "for i in itertools.count():\n  out.append(f(i))\n  if len(out) > 4: break",
        "out, i",
    ),
    "a counter that the work reads": (
        "fold, rate, out = 0, 1.0, []",
        "for i in range(5):\n  if i == 1: continue\n  fold += 1\n  out.append(f(fold) * f(rate))\n"
        "  rate /= 2",
        "out, fold, rate",
    ),
    "a setting that the work reads": (
        "class CFG: lr, size = 0, 2\nparams, out = {}, []\ndef run(): return CFG.lr * CFG.size + params['k']",
        "for lr in (1, 2, 3):\n  CFG.lr = lr\n  params['k'] = f(lr)\n  out.append(run())",
        "out, CFG.lr, params",
    ),
    "a variable of the environment": (
        "out = []\ndef run(): return os.environ['NBGPU_TEST_RATE']",
        "for lr in '12':\n  os.environ['NBGPU_TEST_RATE'] = lr\n  out.append(run())",
        "out, os.environ.pop('NBGPU_TEST_RATE')",
    ),
    "a name that only some passes bind": ("", "for i in range(6):\n  if f(i) == 5: found = [i]", "found"),
    "a name bound in an inner loop": (
        "out = []",
        "for i in range(3):\n  for e in range(2):\n    loss = f(i + e)\n  loss = f(loss)\n  out.append(loss)",
        "out, e",
    ),
    "a timed line": ("out = []", "for i in range(3):\n  %time Y = f(i)\n  out.append(Y)", "out, Y"),
    "a deleted name": ("", "for i in range(3):\n  big = f(i)\n  del big", "'big' in globals(), i"),
    "several loops, each after the last": (
        "",
        "a, b = [], []\nfor i in range(3): a.append(f(i))\nif a:\n  for x in a: b.append(f(x) + sum(a))",
        "a, b",
    ),
    "a with around the loop": (
        "net, out = make().eval(), []",
        "with torch.no_grad():\n  for row in X:\n    out.append(net(row[None]).requires_grad)",
        "out",
    ),
    "a with inside the loop": (
        "w = torch.ones(3, requires_grad=True)",
        "for row in X:\n  with torch.no_grad():\n    w -= f(row)",
        "listed(w.detach()), w.requires_grad",
    ),
    "an input that reuses its buffer": (
        "out = []\ndef batches():\n  buffer = np.zeros(2)\n  for i in range(6):\n    buffer[:] = i\n"
        "    yield buffer",
        "for batch in batches():\n  out.append(f(batch).sum().item())",
        "out",
    ),
    "a shuffled loader": (
        "loader, out = torch.utils.data.DataLoader(X, batch_size=2, shuffle=True), []\ntorch.manual_seed(0)",
        "for batch in loader:\n  out.append(f(batch) / len(loader))",
        "listed(torch.cat(out))",
    ),
}
OUTLETS = {
    "a file around the loop": (
        "",
        "with open('out.txt', 'w') as file:\n  for i in range(20):\n    json.dump(f(i), file)\n"
        "    print(file=file)",
        "open('out.txt').read()",
    ),
    "a file that each pass appends to": (
        "open('log.txt', 'w').close()\nimport time\ndef slow(i): time.sleep(0.05 * (i == 0)); return i",
        "for i in range(6):\n  with open('log.txt', 'a') as log:\n    log.write(f'{slow(i)} ')",
        "open('log.txt').read(), log.closed",
    ),
    "a csv writer": (
        "import csv, io\ntext = io.StringIO()\nwriter = csv.writer(text)",
        "for i in range(3):\n  writer.writerow([i, f(i)])",
        "text.getvalue()",
    ),
    "a bar": (
        "from tqdm import tqdm\nbar = tqdm(total=3)",
        "for i in range(3):\n  bar.set_postfix(y=f(i))\n  bar.update()",
        "bar.n, bar.postfix",
    ),
    "axes among the items": (
        PYPLOT,
        "figure, axes = plt.subplots(1, 3)\nfor ax, i in zip(axes, range(3)):\n  ax.plot([f(i), f(i + 1)])",
        "[listed(ax.lines[0].get_ydata()) for ax in axes]",
    ),
    "the current figure": (
        PYPLOT,
        "for i in range(3):\n  plt.plot([f(i), 0])\n"
        "lines = [listed(line.get_ydata()) for line in plt.gca().lines]",
        "lines",
    ),
    "pandas on the current figure": (
        f"{PYPLOT}\n{PANDAS}",
        "figure = plt.figure()\nfor i in range(3):\n  f(df.n + i).plot()",
        "[listed(line.get_ydata()) for line in figure.axes[0].lines]",
    ),
    "figures that are kept": (
        f"{PYPLOT}\nfigures = []",
        "for i in range(2):\n  figure, ax = plt.subplots()\n  figures.append(figure)\n  ax.plot([f(i)])\n"
        "  plt.close(figure)",
        "[listed(each.axes[0].lines[0].get_ydata()) for each in figures], ax is figures[1].axes[0], "
        "plt.get_fignums()",
    ),
    "a logger that a function uses too": (
        "import logging\nlog, out = logging.getLogger('quiet'), []\ndef g(i): log.debug(i); return i",
        "for i in range(3):\n  log.debug(i)\n  out.append(g(i))",
        "out",
    ),
    "pages of one document": (
        f"{PYPLOT}\nfrom matplotlib.backends.backend_pdf import PdfPages",
        "with PdfPages('all.pdf') as pdf:\n  for i in range(2):\n    figure = plt.figure(figsize=(1, 1))\n"
        "    pdf.savefig(figure)\n    plt.close(figure)\n  pages = pdf.get_pagecount()",
        "pages",
    ),
    "a canvas": (
        "from PIL import Image\ncanvas = Image.new('L', (3, 1))",
        "for i in range(3):\n  canvas.paste(Image.new('L', (1, 1), f(i)), (i, 0))",
        "list(canvas.tobytes())",
    ),
    "loggers as items": (
        "import io, logging\nlogs, text = [logging.getLogger(f'item {i}') for i in range(3)], io.StringIO()\n"
        "for log in logs: log.handlers, log.propagate = [logging.StreamHandler(text)], False",
        "for i, log in enumerate(logs):\n  log.warning('y=%s', f(i))",
        "text.getvalue()",
    ),
    "a logger": (
        "import io, logging\nlog, text = logging.Logger('mine'), io.StringIO()\n"
        "log.addHandler(logging.StreamHandler(text))",
        "for i in range(3):\n  log.warning('y=%s', f(i))",
        "text.getvalue()",
    ),
}
LOOPS = COLLECTING | IDENTITY | CONTROL | OUTLETS


@pytest.mark.parametrize("name", names_of(LOOPS))
def test_the_notebook_ends_as_after_the_plain_loop(notebook, name):
    like_the_plain_loop(notebook, *LOOPS[name])


def test_the_work_runs_in_the_workers_and_the_rest_in_the_notebook(notebook):
    cell = notebook.run("""%%gpu_map
places = [os.getpid()]
for i in range(4):
    places.append(os.getpid())
len(places), places.count(os.getpid())
""")
    assert cell.displays[-1]["text/plain"] == "(5, 1)"


def test_nested_loops_are_one_grid_unless_an_outer_value_can_change(notebook):
    loop = "for a in outer:\n  for b in range(len(a)):\n    for c in 'xy':\n      out.append((f(b), c))"
    like_the_plain_loop(notebook, "outer, out = ['a', 'bb', ''], []", loop, "out, a, b, c")
    assert notebook.value("len(nbgpu.last())") == 6
    like_the_plain_loop(notebook, "outer, out = [[1], [1, 2], []], []", loop, "out, a, b, c")
    assert notebook.value("len(nbgpu.last())") == 3


def test_training_on_the_frame_that_is_written_to_runs_in_the_workers(notebook):
    start(notebook, f"{PANDAS}\ndef fit(n): return os.getpid()")
    notebook.run("""%%gpu_map
for k in (1, 2, 3):
    train = df[df.n != k]
    model = fit(train["n"])
    df.loc[k - 1, "by"] = f(0) * model
""")
    assert notebook.value("df.by.notna().all().item(), os.getpid() in df.by.tolist()") == (True, False)


def test_a_grid_reads_each_inner_loops_items_once(notebook):
    before = (
        "class Dealer:\n  at = 0\n  def deal(self):\n    self.at += 2\n    yield from (self.at, -self.at)\n"
    )
    loop = "for a in range(3):\n  for b in dealer.deal():\n    out.append(f(a + b))"
    like_the_plain_loop(notebook, f"{before}dealer, out = Dealer(), []", loop, "out, dealer.at")
    assert notebook.value("len(nbgpu.last())") == 6


def test_a_break_ends_the_results_at_its_pass(notebook):
    start(notebook)
    notebook.run("%%gpu_map -o passes\nfor i in range(1000):\n  if f(i) > 20: break")
    assert notebook.value("len(passes), len(passes.completed), passes.errors") == (6, 6, {})


def test_a_loop_of_builtins_stays_in_the_notebook_and_says_so(notebook):
    cell = notebook.run("%%gpu_map\nout = []\nfor i in iter(range(3)):\n  out.append(str(i).upper())")
    assert notebook.value("out") == ["0", "1", "2"]
    assert "line 3 runs in the notebook, as it calls only builtins" in cell.stdout


def test_a_name_that_cannot_travel_is_left_unbound_and_a_closed_file_in_silence(notebook):
    start(notebook, "import threading\nguarded = 'old'")
    cell = notebook.run("""%%gpu_map
for i in range(3):
    guarded, y = [threading.Lock()], f(i)
    with open(f"{i}.txt", "w") as file:
        file.write("x")
""")
    assert notebook.value("y, 'guarded' in globals(), 'file' in globals()") == (5, False, False)
    assert "`guarded` is left unbound" in cell.stdout and "guarded[0] is a _thread.lock" in cell.stdout
    assert "file" not in cell.stdout


def test_backward_through_a_sum_of_the_passes_raises_rather_than_give_no_gradients(notebook):
    loop = "total = 0\nfor row in X:\n  total += (w * row).sum()"
    like_the_plain_loop(notebook, "w = torch.ones(3, requires_grad=True)", loop, "listed(total.item())")
    assert "autograd history stayed there" in notebook.fail("total.backward()").message


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        ("np.random.default_rng(0)", "rng.random()"),
        ("np.random.RandomState(0)", "rng.randn()"),
        ("random.Random(0)", "rng.random()"),
        ("torch.Generator().manual_seed(0)", "torch.rand(1, generator=rng).item()"),
    ],
)
def test_each_pass_has_its_own_repeatable_stream_of_a_generator(notebook, generator, draw):
    loop = f"%%gpu_map\nfor i in range(4):\n  out.append({draw})"
    runs = []
    for _ in range(2):
        start(notebook, f"rng, out = {generator}, []")
        assert "Warning" not in notebook.run(loop).text + notebook.run(loop).text
        runs.append(notebook.value("out"))
    assert runs[0] == runs[1] and len(set(runs[0])) == 8


def test_a_heading_is_printed_above_the_line_of_its_bookkeeping(notebook):
    start(notebook, "out = []")
    cell = notebook.run(
        "%%gpu_map\nfor k in range(3):\n  print('fold', k)\n  out.append(f(k))\n  print(out[-1])"
    )
    assert cell.stdout == "fold 0\n1\nfold 1\n2\nfold 2\n5\n"


def test_what_a_pass_adds_to_the_users_own_module_comes_home(notebook, write):
    write(
        "tally_of_calls",
        "import warnings\ncalls = []\ndef note(i): calls.append(i)\n"
        "def read(): warnings.warn('old', FutureWarning); return calls\n",
    )
    start(notebook, "import tally_of_calls")
    notebook.run("%%gpu_map --strict\nfor i in range(3):\n  seen = tally_of_calls.read()")
    assert notebook.value("seen is tally_of_calls.calls")
    notebook.run("del seen")
    notebook.run("%%gpu_map --strict\nfor i in range(5):\n  tally_of_calls.note(i)")
    assert notebook.value("tally_of_calls.calls") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%gpu_map\nx = 1", ["no loop to map", "for x in items:", "%%gpu_map x in items"]),
        ("%%gpu_map --background\nfor i in range(2): abs(i)", ["--background needs the loop's heading"]),
        ("%%gpu_map --copy nothing\nfor i in range(2): os.getpid()", ["`nothing` cannot be copied"]),
        ("%%gpu_map i in range(2) --explain\ni", ["--explain is for a cell with a whole `for` loop"]),
        ("%%gpu_map i in range(2) --strict\ni", ["--strict is for a cell with a whole `for` loop"]),
    ],
)
def test_a_cell_that_cannot_be_mapped_is_a_usage_error(notebook, cell, words):
    text = notebook.attempt(cell).stderr
    assert "UsageError" in text and all(each in text for each in words)


def test_explain_marks_each_line_and_runs_none(notebook):
    start(notebook, "class CFG: lr = 0\ndef run(fold): return CFG.lr * fold\nscores = ['old']")
    cell = notebook.run("""%%gpu_map --explain
scores, fold = [], 0
with open("out.txt", "w") as file:
    for lr in (1, 2):
        fold += 1
        CFG.lr = lr
        y = run(fold)
        scores.append(f(y))
        file.write(str(y))
""")
    marks = [line.split()[1] for line in cell.stdout.splitlines()[:8]]
    assert marks == [*["notebook"] * 3, "ahead", "both", "workers", "split", "notebook"]
    assert "<- f(y)" in cell.stdout and "The notebook keeps `file`, `scores`." in cell.stdout
    assert notebook.value("scores, os.path.exists('out.txt')") == (["old"], False)
    assert "each pass changes `y`" in notebook.run("%%gpu_map --explain\nfor i in 'ab':\n  y = f(y)").stdout
