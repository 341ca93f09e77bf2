"""A loop whose passes depend on each other runs in the notebook, under one line, or under --strict raises."""

import pytest

from tests.stories.whole_loops import ends_as_plainly, falls_back, refusal, start

PANDAS = "import pandas as pd\ndf = pd.DataFrame({'text': ['a', 'bb', 'ccc'], 'n': [1, 2, 3]})"

# By name: what comes before, the loop, and the words and the line that the message must name.
CHAINED = {
    "fed back": ("x = 1", "for i in range(3):\n  x = f(x)", "`x`", 3),
    "a recurrent state": (
        "torch.manual_seed(0)\nnet, h = nn.Linear(3, 3), X[0]",
        "for row in X:\n  y = f(row)\n  h = net(h + y)",
        "`h`",
        4,
    ),
    "set by the first pass": ("", "for i in range(3):\n  if i == 0: base = f(i)\n  y = f(base)", "`base`", 3),
    "set by the first pass, behind a handler": (
        "base = 0",
        "for i in range(3):\n  if i == 0: base = f(i)\n  try: y = f(base)\n  except Exception: y = None",
        "`base`",
        3,
    ),
    "read by a function": (
        "last = 0\ndef g(i): return i + last",
        "for i in range(3):\n  y = g(i)\n  last = y",
        "`last`",
        3,
    ),
    "a global": ("n = 0\ndef g():\n  global n\n  n += 1", "for i in range(3):\n  g()", "`n`", 3),
    "a list in a function": (
        "log = []\ndef g(i): log.append(len(log))",
        "for i in range(3):\n  g(i)",
        "`log`",
        3,
    ),
    "a class's counter": (
        "class Job:\n  made = 0\n  def __init__(self): Job.made += 1",
        "for i in range(3):\n  Job()",
        "`Job.made`",
        3,
    ),
    "an array in a function": ("A = np.zeros(3)\ndef g(i): A[i] = 1", "for i in range(3):\n  g(i)", "`A`", 3),
    "a large array": ("A = np.zeros(2**21)\ndef g(i): A[i] = 1", "for i in range(3):\n  g(i)", "`A`", 3),
    "a frame in a function": (
        f"{PANDAS}\ndef g(i): df.loc[i, 'n'] = 9",
        "for i in range(3):\n  g(i)",
        "`df`",
        3,
    ),
    "another name for the list": (
        "out = []\nsame = out",
        "for i in range(3):\n  out.append(f(len(same)))",
        "`same`",
        3,
    ),
    "the element before": ("xs = [1, 0, 0, 0]", "for i in (1, 2, 3):\n  xs[i] = f(xs[i - 1])", "`xs`", 3),
    "a key that is not there yet": ("d = {0: 1}", "for i in (1, 2):\n  d[i] = f(d[i - 1])", "`d`", 3),
    "a queue that grows": ("todo = [1]", "for x in todo:\n  if f(x) < 9: todo.append(f(x))", "`todo`", 3),
    "the next element": ("xs = [1, 2, 3]", "for i, x in enumerate(xs):\n  xs[(i + 1) % 3] = f(x)", "`xs`", 3),
    "an input that reads the sum": (
        "total = 0\ndef more():\n  while total < 9: yield 1",
        "for x in more():\n  total += f(x)",
        "`total`",
        3,
    ),
    "one item twice": ("row = [1]", "for r in [row] * 3:\n  r.append(f(len(r)))", "`r`", 3),
    "an iterator that is read on": (
        "rest = iter(range(9))",
        "for i in rest:\n  if f(i) > 2: break",
        "`rest`",
        2,
    ),
    "a stored object that the work goes on with": (
        "rows = []",
        "for i in range(3):\n  row = [i]\n  rows.append(row)\n  rows[-1].append(1)\n  y = f(len(row))",
        "`rows`",
        5,
    ),
    "a reused buffer in a sum": (
        "total = 0\ndef batches():\n  b = np.zeros(2)\n  for i in range(3):\n    b[:] = i\n    yield b",
        "for b in batches():\n  f(b)\n  total = total + b",
        "`b`",
        3,
    ),
    "a pruned walk": ("", "for top, dirs, _ in os.walk('.'):\n  dirs[:] = f(len(dirs)) * []", "`dirs`", 3),
    "a part of the frame that is written to": (
        f"{PANDAS}\ndef fit(part): return part.sum(numeric_only=True).sum()",
        "for k in (1, 2, 3):\n  train = df[df.n != k]\n  df.loc[k - 1, 'oof'] = fit(train)",
        "`df`",
        4,
    ),
    "a setting that some passes make": (
        "",
        "for i in range(3):\n  if i: os.environ['NBGPU_TEST_RATE'] = 'x'\n  f(i)\n"
        "del os.environ['NBGPU_TEST_RATE']",
        "`os`",
        3,
    ),
    "a key that is not there yet, behind a bare handler": (
        "d = {0: 1}",
        "for i in (1, 2):\n  try: d[i] = f(d[i - 1])\n  except: pass",
        "`d`",
        3,
    ),
    "an inner loop that only the bookkeeping can end": (
        "total = 0\ndef grow(row, x): row.append(x)",
        "for i in range(3):\n  row = [f(i)]\n  while len(row) < 3:\n    grow(row, total)\n"
        "  total += sum(row)",
        "`total`",
        4,
    ),
    "names by reflection": ("", "for i in range(3):\n  if 'y' not in globals(): y = f(i)", "`globals`", 3),
    "a name that a function looks up": (
        "a0, a1 = 5, 6\ndef g(i): return globals().get('a' + str(i))",
        "for i in (0, 1):\n  y = g(i)",
        "names",
        3,
    ),
    "a target that is no name": ("d = {}", "for d['k'] in (1, 2):\n  y = f(d['k'])", "target", 2),
    "a lock": (
        "import threading\nlock = threading.Lock()\ndef g(i):\n  with lock: return i",
        "for i in range(3):\n  y = g(i)",
        "`lock` cannot be sent",
        3,
    ),
    "a cursor in an object": (
        "class Tape:\n  at = 0\n  def read(self): self.at += 1; return self.at\ntape, out = Tape(), []",
        "for i in range(9):\n  out.append(f(tape.read()))",
        "`tape.at`",
        3,
    ),
    "a key that an earlier pass has added": (
        "ids, out = {}, []\ndef id_of(w): return ids.setdefault(w, len(ids))",
        "for w in 'abcabd':\n  out.append(id_of(w))",
        "`ids`",
        3,
    ),
    "an attribute that is read through vars": (
        "class Box: pass\nbox, out = Box(), []\n"
        "def g(i):\n  was = dict(vars(box)); box.last = i\n  return was",
        "for i in range(6):\n  out.append(g(i))",
        "`box.last`",
        3,
    ),
    "a dict that is copied in C": (
        "seen, out = {}, []\ndef g(i):\n  was = {**seen}; seen['last'] = i\n  return was",
        "for i in range(6):\n  out.append(g(i))",
        "`seen`",
        3,
    ),
    "a list that torch reads in C": (
        "log, out = [X[0]], []\ndef g(i):\n  was = torch.cat(log); log.append(X[i])\n  return was",
        "for i in range(6):\n  out.append(g(i))",
        "`log`",
        3,
    ),
    "a heap in a function": (
        "import heapq\nheap = []\ndef g(i): heapq.heappush(heap, -i)",
        "for i in range(6):\n  g(i)",
        "`heap`",
        3,
    ),
    "a dict that a bound method reads": (
        "seen, out = {}, []\nget = seen.get\ndef g(i):\n  was = get(0); seen[0] = i\n  return was",
        "for i in range(6):\n  out.append(g(i))",
        "`seen`",
        3,
    ),
    "a setting that the work reads earlier under another name": (
        "cfg, out = {'t': 0}, []\nparts = [cfg]",
        "for t in range(6):\n  y = f(parts[0]['t'])\n  cfg['t'] = t\n  out.append(y + f(cfg['t']))",
        "`cfg",
        4,
    ),
    "work that fails without its bookkeeping": (
        "n, out = 0, []\ndef fill(row, n): row.append(n)",
        "for i in range(4):\n  n += f(i)\n  row = []\n  fill(row, n)\n  out.append(f(row[0]))",
        "IndexError",
        5,
    ),
    "a queue in an object": (
        "class Job: pass\njob = Job(); job.todo = [1]",
        "for x in job.todo:\n  if f(x) < 9: job.todo.append(f(x))",
        "`job`",
        3,
    ),
    "a queue that a method extends": (
        "class Job:\n  def visit(self, x):\n    if x < 5: self.todo.append(x + 1)\n"
        "job = Job(); job.todo = [1]",
        "for x in job.todo:\n  job.visit(x)",
        "`job`",
        3,
    ),
    "a shuffled input that is written to": (
        "torch.manual_seed(0)\nrows = list(range(9))\n"
        "loader = torch.utils.data.DataLoader(rows, shuffle=True)",
        "for x in loader:\n  rows[8] = f(x.item()) % 7",
        "`rows`",
        3,
    ),
    "a step that seeds": (
        "n, out = 0, []",
        "for i in range(4):\n  n += f(i)\n  np.random.seed(n)\n  out.append(np.random.rand())",
        "`n`",
        4,
    ),
    "a library's attribute": (
        "net, out = nn.LeakyReLU(0.5), []\ndef weaken(): net.negative_slope /= 2; return net(X).sum()",
        "for i in range(5):\n  out.append(weaken())",
        "`net.negative_slope`",
        3,
    ),
    "a method that is replaced": (
        "net, out = nn.Sequential(*(nn.Tanh() for _ in range(9))), []\ndef skip(i): net[i].forward = abs",
        "for i in range(9):\n  skip(i)\n  out.append(net(X).sum())",
        "`net.",
        3,
    ),
    "a large array under another name": (
        "A, out = np.ones(2**20), []\nB = A[:9]",
        "for i in range(5):\n  out.append(f(A[:9].sum()))\n  B[i] = 0",
        "`B`, and so to `A`",
        4,
    ),
    "a function that the bookkeeping gives the work's array": (
        "A, total, out = np.ones(2**20), 0, []\ndef put(a, v): a[0] = v",
        "for i in range(5):\n  total += i\n  put(A, total)\n  out.append(f(A[0]))",
        "`A`",
        4,
    ),
    "a hook that writes to the bookkeeping": (
        "net, out, norms = make().eval(), [], {}",
        "for k in range(3):\n  norms[k] = []\n  def zero(m, i, o):\n"
        "    norms[k].append(o.norm()); return o * 0\n"
        "  hook = net[k].register_forward_hook(zero)\n  y = net(X)\n  hook.remove()\n  out.append(y.sum())",
        "`net`",
        6,
    ),
    "an item under another name": (
        "A, out = np.ones((3, 2)), []",
        "for i, row in enumerate(A):\n  A[i] = i\n  out.append(f(row).sum())",
        "`A`",
        3,
    ),
    "a step that changes its operand only later on": (
        "out, n = [], 0\ndef trim(row, n):\n  if n > 3: row.pop()",
        "for i in range(8):\n  row = [f(i), 1]\n  n += row[1]\n  trim(row, n)\n  out.append(f(len(row)))",
        "`n`",
        5,
    ),
    "a handler for work and bookkeeping": (
        "out, table = [], {0: 0}",
        "for i in range(4):\n  out.append(f(i))\n  try:\n    y = f(i)\n    table[i] += y\n"
        "  except KeyError: y = f(-9)",
        "`table`",
        6,
    ),
    "a seeded stream that both sides draw from": (
        "out = []",
        "for s in range(3):\n  np.random.seed(s)\n  out.append(np.random.rand(len(out) + 1))\n"
        "  y = np.random.rand()",
        "random stream",
        4,
    ),
    "a chain of random numbers": (
        "np.random.seed(0)\norder, out = np.arange(5), []",
        "for i in range(4):\n  order = np.random.permutation(order)\n  out.append(f(order))",
        "`order`",
        3,
    ),
    "a list that a function extends under the loop": (
        "todo = [1]\ndef visit(x):\n  if x < 5: todo.append(x + 1)",
        "for x in todo:\n  visit(x)",
        "`todo`",
        3,
    ),
    "an input that reads what the work changes": (
        "class Agent:\n  skill = 0\n  def learn(self, x): self.skill += x + 1\nagent = Agent()\n"
        "def games():\n  for _ in range(5): yield agent.skill",
        "for x in games():\n  y = agent.learn(x)",
        "`agent`",
        3,
    ),
    "an input that changes what the work reads": (
        "net, out = nn.Linear(600, 600, bias=False).requires_grad_(False), []\n"
        "def fill(m, v): m.weight.fill_(v)\ndef steps():\n  for i in range(5): fill(net, i); yield i",
        "for i in steps():\n  out.append(f(net.weight[0, 0]))",
        "`net`",
        3,
    ),
    "a grid": ("x = 1", "for a in (1, 2):\n  for b in (3, 4):\n    x = f(x + a * b) % 7", "`x`", 4),
}


DRIFT = "A, out = np.zeros(3), []\ndef g(i):\n  if i > 1: A[0] += 1\n  return i"


@pytest.mark.parametrize("name", CHAINED)
def test_it_ends_as_the_plain_loop_does_and_names_the_cause(notebook, name):
    before, loop, words, line = CHAINED[name]
    said = falls_back(notebook, before, loop)
    assert words in said and f"(line {line}: " in said


@pytest.mark.parametrize(
    "option", ["--strict", "--timeout 60", "--retries 1", "--keep-going", "--checkpoint saved", "--copy X"]
)
def test_a_strict_loop_raises_and_the_passes_before_stand(notebook, option):
    start(notebook, DRIFT)
    cell = notebook.fail(f"%%gpu_map {option}\nfor i in range(5):\n  out.append(g(i))")
    assert cell.error == "Error" and f"Without {option.split()[0]}," in cell.message
    assert "`A`" in cell.message and "line 3: " in cell.message
    assert notebook.value("out, A.tolist()") == ([0, 1], [0, 0, 0])


def test_work_that_reads_a_lasting_name_cannot_run_in_the_notebook(notebook, forget):
    start(notebook, "x = 1")
    notebook.run("%%gpu_setup\nscale = 3")
    message = notebook.fail("%%gpu_map\nfor i in range(3):\n  x = f(x * scale)").message
    assert "Without `scale`, which only the workers have" in message and notebook.value("x") == 1


def test_a_strict_loop_is_undone_where_a_conflict_shows_in_the_middle_of_a_pass(notebook):
    refusal(notebook, *CHAINED["a step that changes its operand only later on"][:2])
    assert notebook.value("out, n, i") == ([5, 5, 5], 3, 2)


def test_a_copied_variable_starts_each_pass_as_it_is(notebook):
    start(notebook, DRIFT)
    notebook.run("%%gpu_map --copy A\nfor i in range(4):\n  out.append((g(i), A[0].item()))")
    assert notebook.value("out, A[0].item()") == ([(0, 0), (1, 0), (2, 1), (3, 1)], 0)


def test_a_loop_that_falls_back_draws_the_plain_random_numbers(notebook):
    before = (
        "class Walk:\n  at = 0\n  def step(self): self.at += random.random() + rng.random(); return self.at\n"
        "random.seed(0)\nwalk, rng, out = Walk(), np.random.default_rng(0), []"
    )
    falls_back(notebook, before, "for i in range(6):\n  out.append(f(walk.step()))", "random.random()")


def test_the_workers_take_over_after_one_pass_has_filled_an_array(notebook):
    before = "A, out = np.zeros(3), []\ndef g(i):\n  here()\n  if not A.any(): A[:] = 7\n  return A[0] + i"
    assert "the workers take over" in falls_back(notebook, before, "for i in range(8):\n  out.append(g(i))")
    assert notebook.value("passes_at_home(), len(nbgpu.last().completed)") == (1, 8)


def test_break_else_and_errors_work_in_a_pass_that_runs_in_the_notebook(notebook):
    loop = "for i in range(9):\n  out.append(g(i))\n  if i == {}: break\nelse:\n  out.append('else')"
    for last in (2, 5, 9):
        falls_back(notebook, DRIFT, loop.format(last))
    start(notebook, DRIFT)
    cell = notebook.fail("%%gpu_map\nfor i in range(9):\n  out.append(g(i) // (i - 4))")
    assert cell.error == "ZeroDivisionError" and "----> 3" in cell.traceback
    assert "nbgpu/_" not in cell.traceback and "Conflict" not in cell.traceback
    assert (
        "cannot be resumed"
        in notebook.fail("%%gpu_map --resume\nfor i in range(9):\n  out.append(g(i))").message
    )


def test_a_pass_that_fails_only_for_running_ahead_is_not_a_failure(notebook):
    before = "out = []\ndef g(i):\n  global made\n  if i == 0: made = 5\n  return made + i"
    assert "fail" not in ends_as_plainly(notebook, before, "for i in range(6):\n  out.append(g(i))").text


def test_an_input_that_reuses_its_buffer_gives_the_plain_pass_its_own_item(notebook):
    before = (
        "A, out = np.zeros(2), []\ndef g(b): A[:] += b; return A.sum()\n"
        "def batches():\n  b = np.zeros(2)\n  for i in range(9):\n    b[:] = i + 1\n    yield b"
    )
    falls_back(notebook, before, "for batch in batches():\n  out.append(g(batch))")


def test_a_model_in_the_heading_is_told_of_before_it_runs(notebook):
    start(
        notebook,
        "class Pipe(nn.Module):\n  def forward(self, xs): print('running'); return xs\npipe = Pipe()",
    )
    first, second = notebook.run("%%gpu_map\nfor o in pipe([1, 2]):\n  y = f(o)").stdout.splitlines()
    assert "`pipe([1, 2])` in line 2 runs in the notebook" in first and second == "running"


@pytest.mark.local
def test_a_pass_that_runs_again_finds_no_file_of_its_discarded_run(notebook):
    before = f"""{DRIFT}
shutil.rmtree("made", ignore_errors=True); os.mkdir("made")
def make_once(i):
    if os.path.exists(f"made/{{i}}"): return None
    with open(f"made/{{i}}", "w") as file: file.write("x")
    with open("made/log", "a") as file: file.write(f"{{i}} ")
    return g(i)
"""
    loop = "for i in range(6):\n  out.append(make_once(i))"
    falls_back(notebook, before, loop, "open('made/log').read()")


def test_a_model_that_the_bookkeeping_runs_is_told_of_at_once(notebook):
    before = "net, A, out = make().eval(), X.clone(), []\ndef score(a): return net(a).sum()"
    cell = ends_as_plainly(notebook, before, "for j in range(3):\n  A[:, j] += f(j)\n  out.append(score(A))")
    assert "line 4 runs `net` in the notebook" in cell.stdout and "`A`" in cell.stdout
