"""Functions that a notebook defines act in an item as they do in a plain loop."""

import pytest

from tests.stories.libraries import names_of
from tests.stories.loop import check_like_the_loop, mapped

STORIES = {
    "recursion": ("def fact(n): return n * fact(n - 1) if n else 1", "fact(j + 3)"),
    "mutual recursion": (
        "def even(n): return n == 0 or odd(n - 1)\ndef odd(n): return n != 0 and even(n - 1)",
        "even(j)",
    ),
    "recursive closure": (
        """
        def make(base):
            def power(n): return base * power(n - 1) if n else 1
            return power
        cube = make(3)
        """,
        "cube(j)",
    ),
    "closures share a variable": (
        """
        def make():
            value = 0
            def put(new):
                nonlocal value
                value = new
            return put, lambda: value
        put, get = make()
        """,
        "put(j + 5)\nget()",
    ),
    "global": (
        "def put(v):\n    global seen\n    seen = v * 2\ndef get(): return seen",
        "put(j)\nseen, get()",
    ),
    "a function sees the target and the body's names": (
        "scale = j = -1\ndef f(): return j * scale",
        "scale = 10\nf()",
    ),
    "a function is called before and after an assignment": (
        "k = 7\ndef f(): return k",
        "before = f()\nk = j\nafter = f()\nk = 7\nbefore, after",
    ),
    "decorators": (
        """
        import contextlib, functools
        def twice(f):
            @functools.wraps(f)
            def wrapper(*a): return 2 * f(*a)
            return wrapper
        @twice
        def f(x):
            "Doc."
            return x + offset
        @contextlib.contextmanager
        def held(): yield offset
        offset = [1][0]
        """,
        "with held() as h: pass\nf(j), f.__name__, f.__doc__, f.__wrapped__(j), h",
    ),
    "defaults, attributes and partials": (
        """
        import functools
        def f(a, b=[1], *, c={"k": 2}) -> int: return a + b[0] + c["k"] + f.extra
        f.extra = 10
        g = functools.partial(f, b=[5])
        """,
        "f(j), g(j), f.__annotations__['return'].__name__",
    ),
    "functools.cache": (
        """
        import functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.lru_cache(maxsize=3, typed=True)
        def kind(x): return type(x).__name__
        kind.label = "mine"
        """,
        "fib(80 + j), kind(1), kind(1.0), kind.cache_info().maxsize, kind.label",
    ),
    "singledispatch": (
        """
        import functools
        @functools.singledispatch
        def show(x): return "other"
        @show.register
        def _(x: int): return "int"
        """,
        "show(j), show('a')",
    ),
    "generators and coroutines": (
        "import inspect\ndef count(n): yield from range(n)\nasync def get(x): return x",
        "list(count(j)), inspect.iscoroutinefunction(get)",
    ),
    "inspect.getsource": ("import inspect\ndef f(x):\n    return x  # why", "inspect.getsource(f)"),
    "submodules": (
        "import xml.dom.minidom, email.mime.text\ndef tag(t): return xml.dom.minidom.parseString(t)",
        "tag('<a/>').firstChild.tagName, getattr(email.mime, 'text').__name__",
    ),
    "eval": ("a, b = 2, [3]\ndef f(): return eval('a * b[0]')", "f() + eval('a') + j"),
    "names in data": ("a0, a1, a2 = 5, 6, 7\nnames = ['a0', 'a1', 'a2']", "globals()[names[j]]"),
    "class bodies": (
        "size = [4]\ndef make():\n    class Local:\n        width = size[0]\n    return Local",
        "class Here:\n    size = size + [j]\nmake().width, Here.size",
    ),
    "a builtin's name": ("def sum(x): return 'mine'\ndef f(): return sum([1])", "f(), sum([2])"),
    "a raised recursion limit": (
        "def deep(n): return n and 1 + deep(n - 1)\nsys.setrecursionlimit(6000)",
        "deep(5000 + j)",
    ),
    "methods of the library's objects": (
        "import logging, re\nfind, log, say = re.compile('a+').findall, logging.getLogger('x'), sys.stdout",
        "find('a' * j), log is logging.getLogger('x'), say is sys.stdout",
    ),
}

COMPILED_STORIES = {
    "torch.compile": (
        "gain = torch.tensor(3.0)\n@torch.compile(backend='eager')\ndef f(x): return x * gain",
        "f(torch.tensor(float(j))).item()",
    ),
    "a compiled module is its original": (
        "net = torch.nn.Linear(2, 1)\nfast = torch.compile(net, backend='eager')",
        "torch.nn.init.constant_(net.weight, j)\nfast(torch.ones(2)).item(), type(fast).__name__",
    ),
    "a compiled module's mode": (
        "fast = torch.compile(torch.nn.Dropout(), backend='eager').eval()\nfast.note = 'kept'",
        "fast.training, fast(torch.ones(4)).tolist(), fast.note",
    ),
    "a module compiled in place": (
        "class Net(torch.nn.Module):\n    def forward(self, x): return x + torch.compiler.is_compiling()\n"
        "net = Net()\nnet.compile(backend='eager')",
        "net(torch.tensor(j)).item()",
    ),
    "a compiled method": (
        "net = torch.nn.Linear(2, 1)\nnet.forward = torch.compile(net.forward, backend='eager')",
        "torch.nn.init.constant_(net.weight, j)\nnet(torch.ones(2)).item()",
    ),
    "a backend of the notebook's": (
        "def negate(graph, inputs): return lambda *a: [-out for out in graph(*a)]\n"
        "f = torch.compile(lambda x: x + 1, backend=negate)",
        "f(torch.tensor(j)).item()",
    ),
}

TORCH_STORIES = {
    "torch.no_grad": (
        "w = torch.ones(1, requires_grad=True)\n@torch.no_grad()\ndef f(): return w * 2",
        "f().requires_grad, (w * 2).requires_grad",
    ),
    "torch.jit.script": (
        "def g(x): return x + 1\n@torch.jit.script\ndef f(x, n: int): return g(x) * n",
        "f(torch.ones(1), j).item()",
    ),
    "scripting in the item": (
        "class Net(torch.nn.Module):\n    def forward(self, x): return g(x) * 2\ndef g(x): return x + 1",
        "torch.jit.script(g)(torch.tensor(j)).item(), torch.jit.script(Net())(torch.tensor(j)).item()",
    ),
    "scripted and traced modules": (
        "net = torch.jit.script(torch.nn.Linear(2, 1)).eval()\n"
        "traced = torch.jit.trace(torch.nn.Linear(2, 1), torch.ones(2))",
        "net(torch.ones(2) * j).item(), net.training, traced(torch.ones(2)).item()",
    ),
    "a scripted module with its optimizer": (
        "net = torch.jit.script(torch.nn.Linear(2, 1))\nopt = torch.optim.SGD(net.parameters(), lr=0.5)",
        "torch.nn.init.constant_(net.weight, j)\nopt.zero_grad()\nnet(torch.ones(2)).backward()\nopt.step()\n"
        "net.weight.tolist()",
    ),
    "autograd.Function": (
        """class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, grad): return -grad""",
        "x = torch.ones(1, requires_grad=True)\n(Flip.apply(x) * j).backward()\nx.grad.item()",
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_like_the_loop(notebook, story):
    check_like_the_loop(notebook, *STORIES[story])


@pytest.mark.parametrize("story", names_of(TORCH_STORIES))
def test_with_torch_like_the_loop(notebook, story):
    setup, body = TORCH_STORIES[story]
    notebook.run("import torch\nwarnings.filterwarnings('ignore', '.*torch.jit')")
    check_like_the_loop(notebook, setup, body)


@pytest.mark.slow
@pytest.mark.parametrize("story", COMPILED_STORIES)
def test_with_torch_compile_like_the_loop(notebook, story):
    notebook.run("import torch\nwarnings.filterwarnings('ignore', '.*torch.jit')")
    check_like_the_loop(notebook, *COMPILED_STORIES[story])


@pytest.mark.slow
def test_torch_compile_keeps_its_options(notebook):
    notebook.run("""
import torch
def broken(x):
    torch._dynamo.graph_break()
    return x + 1
def tell(graph, inputs, mode=None):
    has_symbols = any(isinstance(each, torch.SymInt) for each in inputs)
    return lambda *a: [torch.tensor([has_symbols, mode == "mine"])]
whole = torch.compile(broken, backend="eager", fullgraph=True)
told = torch.compile(lambda x: x + 1, backend=tell, dynamic=True, mode="mine")
""")
    assert mapped(notebook, "told(torch.ones(5)).tolist()", "j in [0]") == [[True, True]]
    assert notebook.fail("%%gpu_map j in [0]\nwhole(torch.ones(1))").error == "Unsupported"


def test_an_item_that_is_a_function_reads_a_name_that_the_body_assigns_later(notebook):
    notebook.run("k = [5]\ndef f(): return k[0]")
    assert mapped(notebook, "first = g()\nk = [0]\nabs(first)", "g in [f, lambda: -k[0]]") == [5, 5]


def test_a_function_comes_back_as_itself_and_a_new_one_with_what_it_uses(notebook):
    notebook.run("def f(x): return x + 1\ndef make(n): return lambda x: f(x) * n")
    notebook.run("%%gpu_map -o r j in range(3)\nk = j * 10\nf, make(j), lambda: k")
    assert notebook.value("[(a is f, b(1), c()) for a, b, c in r]") == [
        (True, 2 * j, 10 * j) for j in range(3)
    ]
    assert notebook.value("'k' in globals()") is False


def test_a_redefined_function_and_a_changed_global_reach_warm_workers(notebook):
    notebook.run("k = 1\ndef g(x): return x + k\ndef f(x): return g(x)")
    assert notebook.value("list(nbgpu.map(f, range(4)))") == [1, 2, 3, 4]
    notebook.run("k = 10")
    assert notebook.value("list(nbgpu.map(f, range(4)))") == [10, 11, 12, 13]
    notebook.run("def g(x): return -x")
    assert notebook.value("list(nbgpu.map(f, range(4)))") == [0, -1, -2, -3]
    notebook.run("del g")
    assert notebook.fail("nbgpu.map(f, range(4))").error == "NameError"


def test_a_function_keeps_one_code_object_in_a_worker_so_that_its_compiled_form_stays(notebook):
    notebook.run("def f(): return 1")
    notebook.run("%%gpu_all\nsys.earlier_code = f.__code__")
    notebook.run("%%gpu_all -o same\nvars(sys).pop('earlier_code') is f.__code__")
    assert notebook.value("list(same)") == [True, True]
