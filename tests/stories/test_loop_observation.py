"""Loops whose passes change what outlives them, and yet need nothing from each other, run in the workers."""

import pytest

from tests.stories.whole_loops import ends_as_plainly, start

GAIN = """
class Gain(nn.Module):
    level = None
    def tune(self, level): self.level = level
    def forward(self, x): here(); self.seen = x * self.level; return self.seen.sum()
gain, out = Gain(), []
"""
HOOKED = "net, out = make().eval().requires_grad_(False), []\nnet.register_forward_hook(lambda *_: here())\n"
METER = """
class Meter:
    def __init__(self): self.sums = np.zeros(1)
    def note(self, x): self.sums += x; return self.sums[0]
    __call__ = note
def g(i): here(); return f(i)
meter, out = Meter(), []
"""
LOGGED = """
log = []
def g(i):
    log.append(f(i))
    if i == 3 and not count("mended"): 1 / 0
"""

# By name: what comes before, and the loop. Its work calls `here`.
OVERWRITTEN = {
    "a setter": (GAIN, "for k in (1, 2, 3, 4):\n  gain.tune(k)\n  out.append(gain(X))"),
    "the first value last": (
        f"{GAIN}gain.tune(1)\ndef g(k): here(); gain.tune(k)",
        "for k in (2, 3, 4, 1):\n  g(k)",
    ),
    "read by the bookkeeping in its turn": (
        GAIN,
        "for k in range(3):\n  for j in (1, 2):\n    gain.tune(k + j)\n    y = gain(X)\n"
        "    out.append(len(out) + gain.level)\n  z = k",
    ),
    "read by the bookkeeping under another name": (
        f"{GAIN}parts = [gain]",
        "for k in range(4):\n  gain.tune(k)\n  y = gain(X)\n  out.append(parts[len(out) * 0].level)",
    ),
    "a namespace": (
        "import types\n_cfg, out = types.SimpleNamespace(), []\n"
        "def g(i): here(); _cfg.x = i; return repr(_cfg)",
        "for i in range(5):\n  out.append(g(i))\nlast = _cfg.x",
    ),
    "a view of the weights that is put back": (
        f"{HOOKED}W = net[0].weight.data",
        "for j in range(3):\n  old = W[:, j].clone(); W[:, j] = 0\n  out.append(net(X).sum())\n"
        "  W[:, j] = old",
    ),
    "weights that are put back": (
        HOOKED,
        "for j in range(3):\n  old = net[0].weight[:, j].clone()\n  net[0].weight[:, j] = 0\n"
        "  out.append(net(X).sum())\n  net[0].weight[:, j] = old",
    ),
    "a key that is put back": (
        "sizes, out = {'a': 1, 'b': 2, 'c': 3}, []\ndef g(): here(); return sum(sizes.values())",
        "for k in 'abc':\n  old = sizes[k]\n  sizes[k] = 0\n  out.append(g())\n  sizes[k] = old",
    ),
    "a setting under another name": (
        "cfg, out = {'t': 0}, []\nparts = [cfg]\ndef run(): here(); return parts[0]['t']",
        "for t in range(5):\n  cfg['t'] = t\n  out.append(run())",
    ),
    "a setting that the work sets again": (
        "class Config: pass\ncfg = Config()\ndef put(x): here(); cfg.r += x",
        "for i in range(4):\n  cfg.r = -1\n  put(f(i))",
    ),
    "a bound append": (
        "pile = []\npush = pile.append\ndef g(i): here(); push(i)",
        "for i in range(5):\n  g(i)",
    ),
    "before a break that the bookkeeping decides": (
        "memo, out = {}, []\ndef g(i): here(); memo[i] = i",
        "for i in range(4):\n  g(i)\n  if not out: break\n  g(-1)\n  out.append(i)",
    ),
    "by a pass that draws random numbers": (
        f"{GAIN}def g(k): gain.tune(k); return gain(X + 0 * torch.rand(()))",
        "for k in range(4):\n  out.append(g(k))",
    ),
    "slots": (
        "class Box:\n  __slots__ = ('x', '__dict__')\nbox, out = Box(), []\n"
        "def g(i): here(); box.x = i; return box.x",
        "for i in range(5):\n  out.append(g(i))\nlast = box.x",
    ),
    "a hook that fills a dict": (
        f"{HOOKED}acts = {{}}\n"
        f"for k in (0, 2): net[k].register_forward_hook(lambda m, i, o, k=k: acts.update({{k: o}}))",
        "for row in X:\n  net(row[None])\n  out.append({k: v.sum() for k, v in acts.items()})",
    ),
    "a hook that fills a dict by layer": (
        f"{HOOKED}_acts = {{}}\ndef keep(m, i, o): _acts[m] = o\nnet[0].register_forward_hook(keep)",
        "for row in X:\n  net(row[None])\n  out.append(_acts[net[0]].sum())\nlast = _acts[net[0]]",
    ),
    "a list that is cleared": (
        f"{HOOKED}acts = []\nnet[0].register_forward_hook(lambda m, i, o: acts.append(o))",
        "for row in X:\n  acts.clear()\n  net(row[None])\n  out.append(torch.cat(acts).sum())",
    ),
    "a list that a hook appends to": (
        f"{HOOKED}acts = []\nnet[0].register_forward_hook(lambda m, i, o: acts.append(o))",
        "for row in X:\n  net(row[None])",
    ),
    "a dict that a function fills": (
        "scores = {}\ndef g(i): here(); scores[i] = [f(i)]",
        "for i in range(6):\n  g(i)",
    ),
    "a global": (
        f"{HOOKED}def keep(m, i, o):\n  global act\n  act = o\nnet[0].register_forward_hook(keep)",
        "for row in X:\n  net(row[None])\n  out.append((act, f(act)))",
    ),
    "a setting in an inner loop": (
        "class Config: pass\ncfg, out = Config(), []\ndef run(): here(); return cfg.rate",
        "for k in range(4):\n  base = f(k)\n  for j in (1, 2):\n    cfg.rate = base * j\n"
        "    out.append(run())",
    ),
    "made on first use": (
        "net, out = None, []\ndef get():\n  global net\n  here()\n  net = net or make().eval()\n  return net",
        "for row in X:\n  out.append(get()(row[None]).sum())",
    ),
    "a cached property": (
        "import functools\nclass Data:\n  @functools.cached_property\n  def rows(self): return X * 2\n"
        "data, out = Data(), []\ndef g(i): here(); return data.rows[i]",
        "for i in range(8):\n  out.append(g(i))",
    ),
}
COLLECTED = {
    "a method of any name": (METER, "for i in range(6):\n  meter.note(g(i))"),
    "a call": (METER, "for i in range(6):\n  y = g(i)\n  meter(y)"),
    "a call whose value is used": (METER, "for i in range(9):\n  y = g(i)\n  out.append(meter.note(y))"),
    "through a function": (f"{METER}def note(y): meter.note(y)", "for i in range(9):\n  y = g(i)\n  note(y)"),
    "one that cannot travel": (
        f"{METER}import threading\nmeter.lock = threading.Lock()",
        "for i in range(6):\n  meter.note(g(i))",
    ),
}
OTHERS = {
    "a chain of arrays": (
        "out, state = [], np.arange(4)\ndef g(x): here(); return x.sum()",
        "for i in range(5):\n  state, part = np.split(np.tile(np.roll(state, 1), 2) + i, 2)\n"
        "  out.append(g(part))",
    ),
    "a chain through the pass's own numbers": (
        "out, previous = [], 0\ndef g(n): here(); return n",
        "for begin in range(0, 20, 4):\n  end = min(begin + 6, 20)\n  new = end - previous\n"
        "  out.append(g(new) + f(1))\n  previous = end",
    ),
    "results beside a shuffled loader": (
        "class Job: pass\njob = Job()\ntorch.manual_seed(0)\ndef g(x): here(); return x\n"
        "job.loader, job.out = torch.utils.data.DataLoader(list(range(9)), shuffle=True), []",
        "for x in job.loader:\n  job.out.append(g(x))",
    ),
    "a chain in an inner loop": (
        "out, n = [], 0\ndef g(x): here(); return x",
        "for i in range(4):\n  y = f(i)\n  for j in range(i):\n    n += 1\n    out.append(g(n) + y)",
    ),
    "bookkeeping that draws what the pass has seeded": (
        "out = []\nfrom numpy.random import seed\n"
        "def g(s): here(); seed(s); random.seed(s); torch.manual_seed(s)\n"
        "def noise(n): return np.random.rand(n), random.random(), torch.rand(n)",
        "for s in range(3):\n  g(s)\n  y = noise(1)\n  out.append(noise(len(out) + 1))\nafter = noise(1)",
    ),
    "a function in a wrapper": (
        "import functools\nz, out = 0, []\ndef shift(v, s): return v * s + z\ndef g(a): here(); return f(a)",
        "for a in (1, 2, 3):\n  z = g(a)\n  out += map(functools.partial(shift, s=a), [len(out)])",
    ),
    "a function in a wrapper that collects": (
        "import functools\nlog, out = [], []\ndef note(x): log.append(x)\ndef g(i): here(); return i",
        "for i in range(4):\n  out.append(g(i))\n  functools.partial(note)(len(out))",
    ),
    "a function in a library's closure": (
        "out = []\ndef g(a): here(); return f(a)",
        "for a in (1, 2, 3):\n  for b in (1, 2):\n    z = g(a + b)\n"
        "    out.append(torch.no_grad()(lambda v: v + z)(len(out)))\n  y = a",
    ),
    "views that are kept": (
        "A, out = np.ones((4, 2)), []\ndef g(i): here(); return A[i], X[i, 1:]",
        "for i in range(4):\n  out.append(g(i))\nout[1][0][:] = 7\nout[2][1][:] = 7",
    ),
    "separate generators as items": (
        "out = []\ndef g(rs): here(); return rs.rand()",
        "for rs in [np.random.RandomState(s) for s in range(5)]:\n  out.append(g(rs))",
    ),
}
LOOPS = OVERWRITTEN | COLLECTED | OTHERS


@pytest.mark.parametrize("name", LOOPS)
def test_it_ends_as_the_plain_loop_does_with_its_work_in_the_workers(notebook, name):
    cell = ends_as_plainly(notebook, *LOOPS[name])
    assert notebook.value("passes_at_home()") <= (
        name in ("a call whose value is used", "through a function")
    )
    assert "a call whose" in name or "through a" in name or "nbgpu:" not in cell.text


@pytest.mark.parametrize(
    "name", ["a setter", "a hook that fills a dict", "a method of any name", "a chain of arrays"]
)
def test_a_checkpoint_of_such_a_loop_is_reused(notebook, name):
    for _ in range(2):
        ends_as_plainly(notebook, *LOOPS[name], options="--checkpoint saved")
    assert notebook.value("len(os.listdir('places'))") <= 4 * (name == "a method of any name")


@pytest.mark.parametrize("anew", ["", "log = []"])
@pytest.mark.parametrize("options", ["", "-o passes"])
def test_resume_appends_once_what_the_work_itself_appends(notebook, marks, anew, options):
    start(notebook, LOGGED)
    cell = f"{anew}\nfor i in range(6):\n  g(i)"
    assert notebook.fail(f"%%gpu_map {options}\n{cell}").error == "ZeroDivisionError"
    assert notebook.value("log") == [1, 2, 5]
    marks.set("mended")
    notebook.run(f"%%gpu_map {options} --resume\n{cell}")
    assert notebook.value("log") == [1, 2, 5, 10, 17, 26]


def test_traced_objects_look_the_same_to_the_pass(notebook):
    before = (
        "import pickle\nseen, out = collections.OrderedDict(), []\ndef g(i):\n  seen['last'] = i\n"
        "  return repr(seen), type(copy.deepcopy(seen)).__name__, type(seen)(a=1), json.dumps(seen), "
        "pickle.loads(pickle.dumps(seen)), isinstance(seen, collections.OrderedDict)"
    )
    assert "nbgpu:" not in ends_as_plainly(notebook, before, "for i in range(5):\n  out.append(g(i))").text


def test_a_leftover_name_that_cannot_be_rebuilt_is_left_unbound(notebook):
    start(
        notebook,
        "class Shell:\n  def __init__(self): self.core = 1\n  def __setstate__(self, _): 1 / 0\nout = []",
    )
    cell = notebook.run(
        "%%gpu_map\nfor i in range(3):\n  shell, y = [Shell()], [f(i)]\n  out.append(shell[0].core)"
    )
    assert notebook.value("out, y, 'shell' in globals()") == ([1, 1, 1], [5], False)
    assert "`shell` is left unbound" in cell.stdout and "ZeroDivisionError" in cell.stdout
