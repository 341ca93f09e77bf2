"""Items and queued futures that hold the same data."""

import pytest

TOOLS = """
import ctypes, dataclasses, itertools, time, tracemalloc
import numpy as np

RAW_DOMAIN = 0

def peak_mib(work):
    untraced = (ctypes.c_void_p * 5)()  # a PyMemAllocatorEx
    ctypes.pythonapi.PyMem_GetAllocator(RAW_DOMAIN, untraced)
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] >> 20
    finally:
        # Python crashes if tracing stops while a native thread, as one of Ray's, is in the hook for raw
        # memory (gh-128679). So that hook goes first, and such a thread gets time to leave it.
        ctypes.pythonapi.PyMem_SetAllocator(RAW_DOMAIN, untraced)
        time.sleep(0.05)
        tracemalloc.stop()

@dataclasses.dataclass
class Config:
    texts: list
    lr: int

texts = [f"sentence {i} " * 50 for i in range(1500)]  # 1 MiB
series = np.arange(1 << 19, dtype=float)
"""


@pytest.mark.parametrize("brackets", ["[{}]", "({})"], ids=["list", "generator"])
@pytest.mark.parametrize(
    ("items", "body"),
    [
        ("Config(texts, lr) for lr in range(100)", "len(item.texts) + item.lr"),
        ("Config(list(texts), lr) for lr in range(100)", "len(item.texts) + item.lr"),
        (
            "pair for pair in itertools.product([texts, texts[1:], texts[2:]], range(33))",
            "len(item[0]) + item[1]",
        ),
        pytest.param(
            "series[i : i + 30_000] for i in range(0, 400_000, 1000)",
            "float(item[0] + item[-1])",
            marks=pytest.mark.local,
        ),
    ],
    ids=["attribute", "equal lists", "product", "windows"],
)
def test_items_do_not_each_hold_a_copy(notebook, brackets, items, body):
    items = brackets.format(items)
    notebook.run(TOOLS + f"def work(item): return {body}\nnbgpu.map(abs, [0])")
    notebook.run(f"r, peak = peak_mib(lambda: nbgpu.map(work, {items}))")
    assert notebook.value(f"list(r) == list(map(work, {items}))")
    assert notebook.value("peak") < 40


def test_a_window_that_an_item_writes_to_is_its_own(notebook):
    notebook.run(TOOLS + "def work(window): window += 1; return float(window[0])")
    assert notebook.value("list(nbgpu.map(work, [series[i : i + 99] for i in range(50)]))") == list(
        range(1, 51)
    )


def test_queued_futures_hold_one_copy_of_each_state_of_what_they_capture(notebook, marks):
    notebook.run(
        TOOLS
        + """
pool = nbgpu.default_pool()
gate = pool.map(until, ["go", "go"], background=True)
def submit(i):
    if i == 50: texts.append("one more")
    return pool.submit(lambda: len(texts))
futures, peak = peak_mib(lambda: [submit(i) for i in range(100)])
mark("go")
"""
    )
    assert notebook.value("[each.result() for each in futures]") == [1500] * 50 + [1501] * 50
    assert notebook.value("peak") < 20


@pytest.mark.parametrize("each", [1, 2])
def test_an_items_own_class_is_not_opened_for_all_the_others(notebook, marks, each):
    notebook.run(f"""
class Counted:
    def __reduce__(self): return mark, ("opened",)
def make(k):
    class Net:
        counted = Counted()
        def size(self): return k
    return [Net() for _ in range({each})]
nets = [net for k in range(200) for net in make(k)]
r = nbgpu.map(lambda net: (net.size(), net), nets)
""")
    assert notebook.value("[(size, type(net)) for size, net in r] == [(n.size(), type(n)) for n in nets]")
    assert marks.count("opened") < 20 * 200 * each
