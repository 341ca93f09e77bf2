"""Arrays, tensors and frames on their way to real workers and back."""

import textwrap

import pytest

from tests.stories.loop import check_like_the_loop, mapped

# Each makes `x`, and says what must be the same for it in the notebook, in an item, and when it is back.
STORIES = {
    "every dtype": (
        """
        warnings.filterwarnings("ignore", "ComplexHalf")
        kinds = {k for k in vars(torch).values() if type(k) is torch.dtype and ".q" not in str(k)}
        x = [torch.arange(32, dtype=torch.uint8).view(k) for k in sorted(kinds, key=str)]
        """,
        "[(str(t.dtype), t.view(torch.uint8).tolist()) for t in x]",
    ),
    "memory formats": (
        "a = torch.randn(2, 3, 4, 5)\nx = a.to(memory_format=torch.channels_last), a.mT, a[:0], a.sum()",
        "[(t.stride() if t.numel() else tuple(t.shape), t.tolist()) for t in x]",
    ),
    "sparse": ("x = torch.eye(3).to_sparse()", "str(x.layout), x.is_coalesced(), x.to_dense().tolist()"),
    "parameters": (
        "x = [torch.nn.Parameter(torch.ones(2), flag) for flag in (True, False)]\n"
        "x[0].grad, x[0].note = torch.full([2], 3.0), 'mine'",
        "[(type(p).__name__, p.requires_grad) for p in x], x[0].grad.tolist(), x[0].note",
    ),
    "tied weights": (
        "x = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))\nx[1].weight = x[0].weight\n"
        "x[2].weight.data = x[0].weight.data.T",
        "x[1].weight is x[0].weight, x[2].weight.data_ptr() == x[0].weight.data_ptr(), x[2].weight.tolist()",
    ),
    "a tensor's subclass": (
        "class Tagged(torch.Tensor): pass\nx = torch.ones(2).as_subclass(Tagged)\nx.tag = 5",
        "type(x) is Tagged, x.tag, x.tolist()",
    ),
    "meta and lazy modules": (
        "x = torch.nn.Linear(2, 2, device='meta'), torch.nn.LazyLinear(2)",
        "x[0].weight.is_meta, x[1].has_uninitialized_params()",
    ),
    "an array and its tensor": (
        "a = np.arange(1 << 18, dtype='float64')\nx = a, torch.from_numpy(a)[5:]",
        "x[1].data_ptr() - x[0].ctypes.data, x[1][-1].item()",
    ),
    "structured": (
        "x = np.array([(1, 'ab', [2, 3])], dtype=[('n', '>i2'), ('s', 'U2'), ('v', 'f4', 2)])\n"
        "x = x, x['v'], x.view(np.recarray)",
        "str(x[0].dtype), x[0]['s'].tolist(), x[2].n.tolist(), np.shares_memory(x[0], x[1])",
    ),
    "objects": (
        "class C: pass\nc = C()\nx = np.array([c, c, None, torch.nn.ReLU()], dtype=object)",
        "x[0] is x[1], type(x[0]) is C, repr(x[2:].tolist())",
    ),
    "masked": (
        "x = np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=9, hard_mask=1)\nx = x, x[1:], np.ma.masked",
        "x[0].filled().tolist(), x[1].tolist(), x[0].hardmask, x[2] is np.ma.masked",
    ),
    "an array's subclass": (
        """
        class Measured(np.ndarray):
            def __array_finalize__(self, source): self.unit = getattr(source, "unit", None)
        x = np.arange(3).view(Measured)
        x.unit = "m"
        """,
        "type(x) is Measured, x[1:].unit, x.tolist()",
    ),
    "a read-only memmap": (
        "np.save('a.npy', np.arange(12).reshape(3, 4))\nx = np.load('a.npy', mmap_mode='r')[::-1, 1:]",
        "type(x).__name__, x.tolist()",
    ),
    "a memmap whose file was replaced": (
        "np.save('a.npy', np.arange(3))\nx = np.load('a.npy', mmap_mode='r')\n"
        "os.name == 'nt' or (np.save('b.npy', np.arange(3) + 9), os.replace('b.npy', 'a.npy'))",
        "x.tolist()",
    ),
    "pandas": (
        """
        import pandas as pd
        x = pd.DataFrame({"n": pd.array([1, None]), "c": pd.Categorical(["a", "b"]), "s": ["x", None]})
        x.index, x.attrs["k"], x["f"] = pd.date_range("2020", periods=2, tz="UTC"), 1, 0.5
        """,
        "x.to_csv(), str(x.dtypes), x.attrs, x.index.freqstr",
    ),
}


@pytest.fixture
def notebook(notebook):
    notebook.run("import numpy as np, torch")
    return notebook


@pytest.mark.parametrize("story", STORIES)
def test_there_and_back(notebook, story):
    setup, facts = STORIES[story]
    notebook.run(f"{textwrap.dedent(setup)}\ndef facts(x): return {facts}")
    notebook.run("%%gpu_map -o r given in [x, x]\nfacts(x), facts(given), x")
    assert notebook.value("[(a, b, facts(c)) for a, b, c in r]") == [(notebook.value("facts(x)"),) * 3] * 2


def test_a_result_with_a_history_comes_back_as_a_leaf(notebook):
    notebook.run("w = torch.ones(2, requires_grad=True)")
    notebook.run("%%gpu_map -o r j in [3]\nw * j")
    assert notebook.value("r[0].tolist(), r[0].requires_grad, r[0].is_leaf") == ([3, 3], True, True)


def test_hooks_come_along(notebook):
    setup = """
        net = torch.nn.Linear(1, 1, bias=False)
        net.register_forward_hook(lambda module, given, out: out * 2)
        net.weight.register_hook(lambda grad: grad * 3)
        net.weight.register_post_accumulate_grad_hook(lambda p: p.grad.add_(1) is None or None)
    """
    check_like_the_loop(
        notebook, setup, "net.zero_grad()\nnet(torch.ones(1) * j).backward()\nnet.weight.grad.item()"
    )


def test_frames_that_share_memory_do_not_see_each_others_changes(notebook):
    setup = """
        import pandas as pd
        def make():
            whole = pd.DataFrame({"a": [1.0, 2.0, 3.0]})
            return whole, whole.iloc[:2], whole["a"]
        def change(whole, head, column):
            head.iloc[0, 0] = 10
            column.iloc[1] = 20
            whole.iloc[2, 0] = 30
            return whole["a"].tolist(), head["a"].tolist(), column.tolist()
        frames = make()
    """
    check_like_the_loop(notebook, setup, "change(*frames)", "j in [0]")
    notebook.run("%%gpu_map -o r j in [0]\nmake()")
    assert notebook.value("change(*r[0])") == notebook.value("change(*make())")


def test_a_read_only_array_is_so_in_an_item(notebook):
    notebook.run("a = np.zeros(3)\na.flags.writeable = False")
    assert mapped(notebook, "a.flags.writeable") == [False] * 3


def test_a_small_view_travels_without_its_parent_both_ways(notebook):
    notebook.run("column = torch.ones(1000, 1000)[:, 0]")
    notebook.run("%%gpu_map -o r j in [0]\ncolumn.untyped_storage().nbytes(), torch.ones(1000, 1000)[:, 0]")
    assert notebook.value("r[0][0], r[0][1].untyped_storage().nbytes()") == (4000, 4000)


def test_a_result_is_not_changed_by_the_next_item(notebook):
    notebook.run("A = np.zeros(1 << 21)")
    notebook.run("%%gpu_map -o r j in range(6)\nA[-1] += j\nA")
    assert notebook.value("[int(a[-1]) for a in r]") == list(range(6))


def test_results_are_writable_and_outlive_their_pool(notebook):
    notebook.run("""
with nbgpu.Pool(1) as pool:
    r = pool.map(lambda n: (torch.ones(n), np.frombuffer(bytes(8 * n))), [3, 1 << 20, 1 << 20])
for tensor, array in r:
    tensor += 1
    array += 5
""")
    assert notebook.value("[(t[-1].item(), a[-1].item()) for t, a in r]") == [(2, 5)] * 3
