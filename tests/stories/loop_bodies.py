"""Random loop bodies, and what comes before them."""

import textwrap

from hypothesis import strategies as st

BEFORE = """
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
"""
OPENING = (
    "for i, record in enumerate(records):\n  a = f(i)\n  b = f(record['x'])\n  row = pair(a)\n"
    "  v = np.array(row)\n"
)
# Objects are compared by content, and by which of them are one and the same.
CHECK = """json.dumps([
    out, rows, list(table.items()), secret, vars(box), sums, grid, total, best, count, last, winner,
    records, i, [globals().get(name) for name in ("a", "b", "c", "j", "row", "other", "v")],
    [[one is two for two in [*rows, *out, winner]]
     for one in [*rows, row, record] if isinstance(one, list | dict)],
], default=lambda each: each.tolist())"""

_OWN = ["i", "a", "b", "f(a + b)", "len(row)", "row[-1]", "record['x']", "int(v[0])"]
_WORK = [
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
]
_BOOKKEEPING = [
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
]
_CARRIED = [
    "total",
    "count",
    "last",
    "len(out)",
    "len(same)",
    "peek()",
    "len(secret)",
    "scaled(2)",
    "len(table)",
]
_CHAINING = [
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
]


@st.composite
def _statement(draw, is_independent, depth):
    numbers = st.sampled_from(_OWN if is_independent else _OWN * 3 + _CARRIED)
    shape = draw(st.sampled_from(["simple"] * 6 + ["if", "else", "for", "jump"] if depth else ["simple"]))
    if shape == "simple":
        pieces = draw(st.sampled_from(_WORK + _BOOKKEEPING + ([] if is_independent else _CHAINING))).split(
            "{n}"
        )
        return "".join(piece + draw(numbers) for piece in pieces[:-1]) + pieces[-1]
    test = f"{draw(numbers)} % {draw(st.integers(2, 4))} == {draw(st.integers(0, 1))}"
    if shape == "jump":
        return f"if {test}:\n  {draw(st.sampled_from(['continue', 'continue', 'break']))}"
    block = _block(is_independent, depth - 1, 1, 3)
    if shape == "for":
        return f"for j in range({draw(numbers)} % 3):\n{draw(block)}"
    return f"if {test}:\n{draw(block)}" + (f"\nelse:\n{draw(block)}" if shape == "else" else "")


def _block(is_independent, depth, least, most):
    statements = st.lists(_statement(is_independent, depth), min_size=least, max_size=most)
    return statements.map(lambda lines: textwrap.indent("\n".join(lines), "  "))


def loops(*, is_independent):
    """In an independent loop, no work reads what another pass has written."""
    return _block(is_independent, 2, 3, 8).map(lambda body: OPENING + body)
