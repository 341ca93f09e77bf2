"""Random loop bodies, and what comes before them.

A body is put together from the statements of `VALUES` and of one or two other topics. It takes so few
because a dependence needs two statements that meet in one variable.

In a statement, each `{n}` is replaced by an expression that gives an integer, and each `{m}` by the name of
a method. All the arithmetic is on whole numbers, so two runs can be compared exactly.
"""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from hypothesis import strategies as st


@dataclass
class Topic:
    """One kind of variable, and what a loop may do with it."""

    before: str  # makes the variables
    state: str  # an expression for all that they hold, which changes nothing
    independent: Sequence[str]  # statements whose work reads nothing that another pass has written
    chaining: Sequence[str]  # statements that may make a pass depend on an earlier one
    carried: Sequence[str]  # integers that may come from an earlier pass
    own: Sequence[str] = ()  # integers that do not, unless the loop has a chaining statement


VALUES = Topic(
    before="""
class Box:
    def __init__(self): self.x, self.log = 0, []
def f(x): return (int(np.sum(x)) * 7 + 3) % 11
def pair(x): return [f(x), f(f(x))]
def grow(target, x): target.append(f(x))
def peek(): return len(out) + total
def hidden(x): secret.append(x)
def scaled(x): return x * box.x
out, rows, table, secret, box = [], [], {0: 0}, [], Box()
same, sums, grid = out, np.zeros(2, int), np.zeros((6, 2), int)
total, best, count, last, winner = 0, -1, 0, 0, None
records = [{"x": k} for k in (3, 1, 4, 1, 5, 9)]
""",
    state="""[out, same, rows, list(table.items()), secret, vars(box), sums, grid, total, best, count, last,
              winner, records, identities(rows)]""",
    own=["i", "a", "b", "f(a + b)", "len(row)", "row[-1]", "record['x']", "int(v[0])"],
    independent=[
        # Work
        "a = f({n})",
        "b += {n}",
        "c = pair({n})",
        "row.append({n})",
        "grow(row, {n})",
        "other = row\nother[0] = {n}",
        "row = pair({n})",
        "v += {n}",
        "v[1:][:] = {n}",
        "record['y'] = {n}",
        "record['row'] = row",
        "def late(): return a + b\nc = late()",
        "try:\n  c = 6 // ({n} % 3)\nexcept ZeroDivisionError:\n  row.append(0)",
        "while len(row) < 4:\n  grow(row, {n})",
        "other = v[:1]\nother += {n}",
        # Bookkeeping
        "out.append({n})",
        "out.append(record)",
        "out.extend(row)",
        "rows.append(row)",
        "rows += [row, [{n}]]",
        "table[i] = row",
        "table[{n} % 3] = {n}",
        "box.log.append({n})",
        "box.x = {n}",
        "total += {n}",
        "total = total * 2 + {n}",
        "sums += v",
        "sums = sums + v",
        "grid[i] = v",
        "grid[i, 0] += {n}",
        "count += 1",
        "out.append(v)",
        "out.append(dict(row=row, v=v * {n}))",
        "out += [x + {n} for x in row if x > best]",
        "table.setdefault(str(i % 2), []).append({n})",
        "try:\n  out.append(6 // f({n}))\nexcept ZeroDivisionError:\n  total -= 1",
        "best = max(best, f({n}))",
        "if {n} > best:\n  best, winner = {n}, row",
        "if len(rows) > 1:\n  last = len(rows[-1]) + len(rows[-2])",
    ],
    chaining=[
        "last = {n}",
        "hidden({n})",
        "same.append({n})",
        "grow(out, {n})",
        "if rows:\n  rows[-1].append({n})",
        "if rows:\n  grow(rows[0], {n})",
        "if rows:\n  row = rows[-1]",
        "records[(i + 1) % 6]['x'] = {n}",
        "record = records[0]",
        "v = sums",
        "a = f(grid[i, 0])",
        "b = f(grid[i - 1])",
        "other = grid[i]\na = f(other)",
        "if i in table:\n  continue",
        "c = f(box.x)",
        "rows.append(row)\nrows[-1][0] += 1",
        "if winner is not None:\n  winner.append({n})",
        "if records[i - 1].get('y'):\n  total += 1",
    ],
    carried=[
        *("total", "count", "last", "len(out)", "len(same)", "len(table)"),
        *("peek()", "len(secret)", "scaled(2)"),
    ],
)

# An independent loop only writes to `sheet` and `cube`, and only reads `weights` and `gains`.
VIEWS = Topic(
    before="""
sheet, cube = np.zeros((6, 2), int), torch.zeros(6, 2, dtype=int)
column, face = sheet[:, 0], cube.numpy()
weights, gains = np.arange(4), torch.arange(4)
head, raw, tail, shelf = weights[:2], gains.numpy(), gains[2:], {"weights": weights}
""",
    state="[sheet, cube, column, face, weights, gains, head, raw, tail, shelf]",
    own=["f(weights)", "f(head)", "int(gains.sum())", "int(tail[0])", "f(raw)"],
    independent=[
        "sheet[i] = v",
        "column[i] += {n}",
        "cube[i] = torch.from_numpy(v)",
        "face[i, 1] = {n}",
        "cube.view(-1)[i] += {n}",
        "cube[i].add_({n})",
        "part = sheet[i]\npart[0] = {n}",
        "part = weights[1:]\nb = f(part)",
        "part = gains.clone()\npart[:2] += {n}\na = f(part.numpy())",
        "part = torch.from_numpy(v)\npart += {n}",
        "out.append(head)",
        "out.append(weights[1:3])",
        "out.append(gains[:2])",
    ],
    chaining=[
        "head[0] = {n}",
        "raw[1] += {n}",
        "tail.add_({n})",
        "gains.data[3] = {n}",
        "shelf['weights'][1] = {n}",
        "part = weights[1:]\npart += {n}",
        "part = gains.detach()\npart[2] = {n}",
        "np.add(weights, {n}, out=weights)",
        "c = int(raw[i % 4])\nraw[i % 4] = 0\na = int(gains.sum())\nraw[i % 4] = c",
        "v = sheet[i - 1]",
        "out.append(cube[0])",
    ],
    carried=["f(column)", "f(sheet)", "f(face)", "int(cube.sum())"],
)

# A hook of `net` overwrites a key of `acts`, and one of `spy` appends to `norms`.
HOOKS = Topic(
    before="""
def network():
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)).requires_grad_(False)
    for weight in layers.parameters():
        weight.fill_(1)
    return layers
def ask(model, x): return int(model(torch.tensor([x % 11, 1.0]))) % 13
def store(name):
    def hook(layer, args, output): acts[name] = output
    return hook
def ablate(layer, args, output):
    norms.append(int(output.sum()))
    return output * 0
net, spy, acts, norms = network(), network(), {}, []
net[0].register_forward_hook(store("first"))
spy[0].register_forward_hook(lambda layer, args, output: norms.append(int(output.sum())))
bias = net[1].bias.data
""",
    state="[acts, norms, net.state_dict(), net.training, [len(each._forward_hooks) for each in net]]",
    own=["ask(net, a)"],
    independent=[
        "a = ask(net, {n})",
        "b = ask(net, {n})\nout.append(int(acts['first'].sum()))",
        "ask(net, {n})\na = f(acts['first'].numpy())",
        "ask(net, {n})\nout.append(acts['first'])",
        "handle = net[0].register_forward_hook(lambda *args: args[2] + i)\n"
        "b = ask(net, {n})\nhandle.remove()",
        "with net[1].register_forward_hook(lambda *args: row.append(int(args[2]))):\n  a = ask(net, {n})",
        "with net[1].register_forward_hook(store('second')):\n"
        "  ask(net, {n})\nout.append(int(acts['second']))",
        "net.eval()\nb = ask(net, {n})",
    ],
    chaining=[
        "a = ask(spy, {n})",
        "handle = net[0].register_forward_hook(ablate)\nout.append(ask(net, {n}))\nhandle.remove()",
        "net[1].register_forward_hook(lambda *args: args[2] + 1)",
        "bias += {n} % 3",
        "net[0].weight[0, 0] = {n} % 3",
        "acts.clear()",
        "norms.clear()",
        "net.train(i % 2 == 0)",
    ],
    carried=["len(norms)", "len(acts)", "int(sum(acts.get('first', [])))", "int(net.training)"],
)

# The wrappers hide that `shifted` reads the global `offset`, and that `push` changes `pile`.
WRAPPERS = Topic(
    before="""
def shifted(x, by=0): return f(x + by + offset)
class Caller:
    def __init__(self, function): self.function = function
    def __call__(self, x): return self.function(x)
def make_counter():
    ticks = 0
    def tick():
        nonlocal ticks
        ticks += 1
        return ticks
    return tick, lambda: ticks
offset, pile = 0, []
later, vectorized, caller = functools.partial(shifted, by=1), np.vectorize(shifted), Caller(shifted)
push, height = Caller(pile.append), functools.partial(len, pile)
tick, ticked = make_counter()
""",
    state="[offset, pile, ticked()]",
    independent=[
        "offset = {n}\na = later({n})",
        "offset = f({n})\nb = f(vectorized(v))",
        "offset = f({n})\nout.append(caller({n}))",
        "offset = f({n})\nout.append(later(len(out)))",
        "offset = f({n})\ntable[i] = vectorized(grid[i])",
        "offset = f({n})\ntotal += caller(total % 5)",
        "c = functools.partial(grow, row)({n})",
        "a = Caller(lambda x: x + b)({n})",
        "push({n})",
        "tick()",
    ],
    chaining=["offset = {n}", "offset += 1", "pile.append({n})", "a = tick()", "Caller(hidden)({n})"],
    carried=["later(1)", "caller(2)", "f(vectorized(v))", "height()", "ticked()"],
)

# Every object has a method of each name, so the name says nothing about what the method does.
_METHODS = ["append", "update", "fit", "predict", "get", "reset", "wibble", "__call__"]
METHODS = Topic(
    before=f"""
class Meter:
    def __init__(self): self.seen = []
    def size(self): return len(self.seen)
    def collect(self, x): self.seen.append(x)
    {" = ".join(_METHODS)} = collect
class Dial:
    def __init__(self): self.level = 0
    def read(self, x): return f(x + self.level)
    def turn(self, x): self.level = x
    {" = ".join(_METHODS)} = turn
class Clock:
    def __init__(self): self.time = 0
    def advance(self, x):
        self.time += 1 + x % 2
        return self.time
    {" = ".join(_METHODS)} = advance
class Ruler:
    def measure(self, x): return f(x)
    {" = ".join(_METHODS)} = measure
meter, dial, clock, ruler = Meter(), Dial(), Clock(), Ruler()
""",
    state="[vars(each) for each in (meter, dial, clock, ruler)]",
    own=["ruler.{m}(b)"],
    independent=[
        "meter.{m}({n})",
        "meter.{m}(row)",
        "meter.{m}(f({n}))\nlast = meter.size()",
        "clock.{m}({n})",
        "dial.{m}({n})\na = dial.read({n})",
        "dial.{m}({n})\nout.append(dial.read({n}))",
        "b = ruler.{m}({n})",
    ],
    chaining=[
        "dial.{m}({n})",
        "a = clock.{m}({n})",
        "out.append(clock.{m}({n}))",
        "alias = meter\nalias.{m}({n})",
        "[meter, dial][i % 2].{m}({n})",
    ],
    carried=["dial.read(1)", "meter.size()", "clock.time", "clock.{m}(0)"],
)

# The text of the user's module `toolbox`.
TOOLBOX = """
def start():
    global level, ids, notes, squares
    level, ids, notes, squares = 0, {}, [], None
def double(x): return 2 * x % 11
def set_level(x):
    global level
    level = x
def leveled(x): return (x + level) % 11
def note(x): notes.append(x)
def id_of(word):
    if word not in ids:
        ids[word] = len(ids)
    return ids[word]
def square(x):
    global squares
    if squares is None:
        squares = [k * k for k in range(5)]
    return squares[x % 5]
"""
MODULE = Topic(
    before="""
import toolbox
from toolbox import id_of, leveled
toolbox.start()
notes = toolbox.notes
""",
    state="[toolbox.level, list(toolbox.ids.items()), toolbox.notes, notes, toolbox.squares]",
    own=["toolbox.double(a)"],
    independent=[
        "a = toolbox.double({n})",
        "toolbox.notes.append({n})",
        "toolbox.note({n})",
        "b = toolbox.square({n})",
    ],
    chaining=[
        # Nothing traces the reads of a module's variable, so even to overwrite one first is a dependence.
        "toolbox.level = {n}\nb = toolbox.leveled({n})",
        "toolbox.set_level({n})\nout.append(leveled({n}))",
        "out.append(id_of({n}))",
        "toolbox.level += {n}",
        "toolbox.set_level({n})",
        "toolbox.ids[{n}] = 7",
        "notes.append({n})",
    ],
    carried=["leveled(1)", "toolbox.id_of(b)", "len(toolbox.notes)", "toolbox.level"],
)

FIRST_USE = Topic(
    before="""
def loaded():
    global resource
    if resource is None:
        resource = pair(3)
    return resource
def memoized(key):
    if key not in memo:
        memo[key] = f(key) + len(memo)
    return memo[key]
class Lazy:
    @functools.cached_property
    def values(self): return pair(4)
    def first(self, x):
        if not hasattr(self, "start"):
            self.start = x
        return self.start
resource, memo, lazy, basis = None, {}, Lazy(), None
""",
    state="[resource, list(memo.items()), sorted(vars(lazy).items()), basis]",
    independent=[
        "a = loaded()[{n} % 2]",
        "out.append(loaded())",
        "b = memoized(5) + {n}",
        "a = f(lazy.values) + {n}",
        "b = lazy.first(2) + {n}",
        "if basis is None:\n  basis = pair(6)\na = f(basis) + {n}",
    ],
    chaining=[
        "out.append(memoized({n} % 4))",
        "a = lazy.first({n})",
        "if basis is None:\n  basis = pair({n})\nb = f(basis)",
        "resource = None",
        "loaded().append({n})",
        "lazy.values[0] = {n}",
    ],
    carried=["len(memo)", "len(vars(lazy))", "int(resource is None)", "f(loaded())"],
)

OVERWRITES = Topic(
    before="""
class Config:
    depth = 1
def set_mode(x):
    global mode
    mode = x
def configure(x): config.rate, options["size"] = x, x + 1
def by_mode(x): return f(x + mode)
def by_rate(x): return f(x + config.rate)
def by_size(x): return f(x + options["size"])
def by_depth(x): return f(x + config.depth)
config, options, mode = Config(), {"size": 0}, 0
config.rate = 0
""",
    state="[vars(config), Config.depth, options, mode]",
    independent=[
        "config.rate = {n}\na = by_rate({n})",
        "options['size'] = {n}\nb = by_size({n})",
        "options.update(size={n})\nout.append(by_size({n}))",
        "Config.depth = {n}\nout.append(by_depth({n}))",
        "setattr(config, 'rate', {n})\nb = by_rate({n})",
        "mode = {n}\na = by_mode({n})",
        "set_mode({n})\nout.append(by_mode({n}))",
        "set_mode({n})\ntotal += mode",
        "configure({n})\na = by_rate({n}) + by_size({n})",
        "configure({n})\nout.append(config.rate)",
    ],
    chaining=[
        "a = by_rate({n})\nconfig.rate = {n}",
        "out.append(by_size({n}))\nconfigure({n})",
        "out.append(by_mode({n}))\nset_mode({n})",
        "configure(config.rate + 1)",
        "options['size'] += {n}",
        "Config.depth = {n}",
        "config.depth = {n}",
        "set_mode({n})",
        "configure(0)",
    ],
    carried=["by_rate(1)", "by_size(1)", "by_mode(1)", "by_depth(1)", "mode", "config.rate"],
)

# A pass that has not seeded a generator rightly draws other numbers than the plain loop. So a loop with this
# topic begins with one of `_SEEDINGS`.
SEEDS = Topic(
    before="""
def seed_all(x):
    random.seed(x)
    np.random.seed(x)
    torch.manual_seed(x)
def noisy(x): return f(x + random.randrange(11) + np.random.randint(11))
deck = list(range(5))
""",
    state="deck",
    own=["random.randrange(11)", "int(np.random.randint(11))", "int(torch.randint(11, ()))"],
    independent=[
        "a = noisy({n})",
        "b = int(torch.randint(11, ())) + {n}",
        "random.shuffle(row)",
        "v += np.random.randint(5, size=2)",
        "out.append(random.random())",
        "out.append(torch.rand(2))",
        "grid[i] = np.random.permutation(2)",
    ],
    # The bookkeeping draws here, so it decides what any work after it will draw.
    chaining=[
        "random.shuffle(deck)",
        "deck.append(int(np.random.choice(deck)))",
        "deck.append(int(torch.randperm(len(deck))[0]))",
        "total += noisy(total % 5)",
    ],
    carried=["deck[0]", "random.choice(deck)"],
)
_SEEDINGS = ["seed_all(i)", "seed_all(7)", "random.seed(a)\nnp.random.seed(b)\ntorch.manual_seed(i)"]

_TOPICS = [VIEWS, HOOKS, WRAPPERS, METHODS, MODULE, FIRST_USE, OVERWRITES, SEEDS]

BEFORE = "".join(topic.before for topic in [VALUES, *_TOPICS])
# The expressions for the variables that outlive a pass, and the names that a pass binds for itself.
LASTING = [topic.state for topic in [VALUES, *_TOPICS]]
PRIVATE = ["i", "record", "a", "b", "c", "j", "row", "other", "part", "v"]

_OPENING = """for i, record in enumerate(records):
  pid = os.getpid()
  pids.append(pid)
  a = f(i)
  b = f(record['x'])
  row = pair(a)
  v = np.array(row)
"""


def _fill(draw, template, numbers):
    """Replace each `{n}` by one of the `numbers`, and each `{m}` by a method's name."""
    text = re.sub("{n}", lambda _: draw(numbers), template)
    return re.sub("{m}", lambda _: draw(st.sampled_from(_METHODS)), text)


@st.composite
def _statement(draw, templates, numbers, depth):
    shape = draw(st.sampled_from(["simple"] * 6 + ["if", "else", "for", "jump"] if depth else ["simple"]))
    if shape == "simple":
        return _fill(draw, draw(templates), numbers)
    number = _fill(draw, "{n}", numbers)
    test = f"{number} % {draw(st.integers(2, 4))} == {draw(st.integers(0, 1))}"
    if shape == "jump":
        return f"if {test}:\n  {draw(st.sampled_from(['continue', 'continue', 'break']))}"
    block = _block(templates, numbers, depth - 1, 1, 3)
    if shape == "for":
        return f"for j in range({number} % 3):\n{draw(block)}"
    return f"if {test}:\n{draw(block)}" + (f"\nelse:\n{draw(block)}" if shape == "else" else "")


def _block(templates, numbers, depth, least, most):
    statements = st.lists(_statement(templates, numbers, depth), min_size=least, max_size=most)
    return statements.map(lambda lines: textwrap.indent("\n".join(lines), "  "))


def _one_from(groups):
    """Choose a group, and then one of its members, so that a large group does not crowd out the others."""
    return st.sampled_from([group for group in groups if group]).flatmap(st.sampled_from)


@st.composite
def loops(draw, *, is_independent):
    """The text of a loop. In an independent one, no work reads what another pass has written."""
    topics = [VALUES, *draw(st.lists(st.sampled_from(_TOPICS), min_size=1, max_size=2, unique_by=id))]
    templates = [topic.independent for topic in topics]
    numbers = [VALUES.own, *(topic.own for topic in topics)]
    if not is_independent:
        templates += [topic.chaining for topic in topics]
        numbers += [VALUES.own] * 3 + [topic.carried for topic in topics]
    templates, numbers = _one_from(templates), _one_from(numbers)

    body = draw(_block(templates, numbers, 2, 3, 8))
    if SEEDS in topics:
        # No work follows the last statement, so even an independent loop's bookkeeping may draw there.
        first, last = draw(st.sampled_from(_SEEDINGS)), draw(st.sampled_from(["pass", *SEEDS.chaining]))
        body = f"{textwrap.indent(first, '  ')}\n{body}\n  {last}"
    return _OPENING + body
