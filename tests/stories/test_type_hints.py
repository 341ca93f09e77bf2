"""Annotations, aliases and generics are in an item what they are in the notebook, on every Python."""

import sys
import textwrap

import pytest

from tests.stories.libraries import needs
from tests.stories.loop import looped, mapped

IMPORTS = """
import abc, dataclasses, enum, functools, inspect, threading, typing, typing_extensions
from typing import get_type_hints as hints
"""


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


def story(name, setup, body, *marks):
    return pytest.param(textwrap.dedent(setup), body, id=name, marks=marks)


STORIES = [
    story(
        "a function",
        "class Row: pass\ndef f(a: Row, *, b: list[int] | None = None) -> int: return 1",
        "str(inspect.signature(f)), hints(f)['a'] is Row, str(hints(functools.wraps(f)(lambda: 0)))",
    ),
    story(
        "an abstract class",
        """
        class Base(abc.ABC):
            size: int
            @abc.abstractmethod
            def f(self, x: float) -> float: ...
        class Model(Base):
            class Config: pass
            config: Config
            def f(self, x: Config) -> float: return 2
        """,
        "Model().f(j), str(hints(Model)), str(hints(Model.f))",
    ),
    story(
        "a TypedDict that the item extends",
        """
        class A(typing.TypedDict): a: int
        class B(A, total=False): b: str
        T = typing.TypeVar("T")
        class Box(typing_extensions.TypedDict, typing.Generic[T]): content: T
        """,
        "class C(B): c: float\n"
        "str((hints(C), Box[int], hints(Box))), [*B.__required_keys__], [*B.__optional_keys__], B(a=j)",
    ),
    story(
        "a NamedTuple, an enum and a protocol",
        """
        class Point(typing.NamedTuple): x: int; y: float = 2
        class Color(enum.Enum):
            label: str
            RED = 1
        @typing.runtime_checkable
        class HasX(typing.Protocol): x: int
        """,
        "str(inspect.signature(Point)), str(Color.__annotations__), "
        "isinstance(Point(j), HasX), isinstance(j, HasX)",
    ),
    story(
        "a pydantic model",
        """
        import pydantic
        class Inner(pydantic.BaseModel): k: int = 1
        class Outer(pydantic.BaseModel):
            inner: Inner
            rest: list["Outer"] = []
        """,
        "class More(Outer): n: int\nMore(inner={'k': str(j)}, n='2', rest=[{'inner': {}}]).model_dump()",
        needs("pydantic"),
    ),
    story(
        "NewType and type variables",
        """
        Id, P = typing.NewType("Id", int), typing.ParamSpec("P")
        T = typing_extensions.TypeVar("T", bound=int, default=bool)
        Pair = typing_extensions.TypeAliasType("Pair", tuple[T, T], type_params=(T,))
        def f(g: typing.Callable[P, T], i: Id, *a: P.args, **k: P.kwargs) -> Pair: return Id(i)
        """,
        "f(0, j), str(inspect.signature(f)), "
        "str((Id.__supertype__, T.__default__, T.__bound__, Pair.__value__))",
    ),
    story(
        "aliases",
        """
        class Row: pass
        type Rows = list[Row]
        type Json = int | list[Json]
        type Tree[T: int, *Ts, **P] = tuple[typing.Callable[P, T], *Ts] | list[Tree[T, *Ts, P]]
        type Same[T] = T
        def f(rows: Rows) -> Json: return 1
        """,
        "hints(f)['rows'].__value__ == list[Row], Json.__value__ == int | list[Json], Json.__module__, "
        "str(Tree.__value__), set(Tree.__value__.__parameters__) == set(Tree.__type_params__), "
        "Same.__value__ is Same.__type_params__[0]",
        since(12),
    ),
    story(
        "an alias of something undefined",
        "type Later = list[Undefined]\ndef f[T: Undefined](x: Later, y: T): return x",
        "try: seen = Later.__value__\nexcept NameError as error: seen = str(error)\nf(j, 0), seen",
        since(12),
    ),
    story(
        "generics",
        """
        class Node[T: Node, K: (int, str), **P]:
            def __init__(self, value: T): self.value = value
            def kind(self): return T
        def first[T, *Ts](a: T, *rest: *Ts) -> T: return a
        """,
        "T, K, P = Node.__type_params__\n"
        "Node[Node, int, []](j).value, Node(j).kind() is T, T.__bound__ is Node, "
        "str((T, K.__constraints__)), "
        "str(first.__type_params__), hints(first)['a'] is first.__type_params__[0]",
        since(12),
    ),
    story(
        "generics with defaults",
        "class Box[T, U = str]: pass\ntype Table[V = int] = dict[str, V]",
        "str((Box[int], Table.__type_params__[0].__default__))",
        since(13),
    ),
    story(
        "annotations that name something undefined",
        """
        import annotationlib
        lock = threading.Lock()  # It stays behind, though it is among the globals of these annotations.
        def f(x: Undefined, y: int = 1) -> list[np.ndarray] | None: return x + y
        class Base(abc.ABC):
            part: Undefined
            def g(self) -> Undefined: return 2
        @dataclasses.dataclass(slots=True)
        class Link:
            value: Undefined
            rest: Link | None = None
        class Row(typing.TypedDict): a: Undefined
        class Point(typing.NamedTuple): x: Undefined
        texts = functools.partial(annotationlib.get_annotations, format=annotationlib.Format.STRING)
        """,
        "f(j), Base().g(), dataclasses.asdict(Link(j, Link(0))), Row(a=j), Point(j).x, "
        "[texts(each) for each in (Base, Base.g, Row, Point)], texts(f)['x'], list(texts(Link))",
        since(14),
    ),
]


@pytest.mark.parametrize(("setup", "body"), STORIES)
def test_like_the_loop(notebook, setup, body):
    notebook.run(IMPORTS + setup)
    assert mapped(notebook, body) == looped(notebook, body)


def test_no_item_sees_what_another_did_to_annotations(notebook):
    notebook.run("class C: a: int\ndef f(a: int): pass")
    body = """
        seen = [*C.__annotations__], [*f.__annotations__]
        for each in (C, f): each.__annotations__["b"] = str
        seen
    """
    assert mapped(notebook, body, "j in range(6)") == [(["a"], ["a"])] * 6


def test_reading_annotations_costs_no_new_copy(notebook):
    notebook.run("""
class Counted:
    size: int
    def __setstate__(self, state: dict):
        vars(self).update(state)
        with open("opened", "a") as file: file.write("x")
x = Counted()
x.size = 1
""")
    body = "x.size, [*Counted.__annotations__], [*x.__setstate__.__annotations__]"
    assert mapped(notebook, body, "j in range(8)") == [(1, ["size"], ["state"])] * 8
    assert len((notebook.folder / "opened").read_text()) <= 2


def test_annotated_variables_in_a_whole_loop(notebook):
    notebook.run("out = []")
    notebook.run(
        "%%gpu_map\nfor j in range(3):\n    k: int = j * 2\n    n: int = len(out)\n    out.append(k + n)"
    )
    assert notebook.value("out, k, n") == ([0, 3, 6], 4, 2)


def test_an_annotated_variable_of_a_setup_cell_lasts_alone(light_notebook):
    notebook = light_notebook()
    notebook.run("%gpu_pool -n 1")
    cell = notebook.run("%%gpu_setup\nsize: int = 3")
    assert "__" not in cell.text + str(cell.displays) + str(notebook.run("%gpu_pool").displays)
    assert mapped(notebook, "k: int = size + j\nk") == [3, 4, 5]


@since(12)
def test_an_alias_in_a_whole_loop(notebook):
    notebook.run("out = []")
    notebook.run(
        "%%gpu_map\nfor j in range(3):\n    type Row[T] = list[T]\n    out.append((j, str(Row.__value__)))"
    )
    assert notebook.value("out, str(Row.__value__)") == ([(j, "list[T]") for j in range(3)], "list[T]")


@since(14)
def test_a_template_string_in_a_whole_loop(notebook):
    notebook.run("out = []")
    notebook.run("%%gpu_map\nfor j in range(3):\n    k = j * 2\n    out.append(t'{len(out)}: {k + 1:>3}')")
    assert notebook.value("[each.values for each in out]") == [(0, 1), (1, 3), (2, 5)]


@since(14)
def test_a_function_with_an_undefined_annotation_is_a_result_in_a_checkpoint(notebook):
    cell = "%%gpu_map -o r --checkpoint saved j in range(2)\ndef f(x: Undefined, j=j): return x + j\nf"
    for _ in range(2):
        assert "Warning" not in notebook.run(cell).stderr
        assert notebook.value("[f(10) for f in r]") == [10, 11]


@since(14)
def test_hints_reach_a_process_that_an_item_spawns(notebook):
    notebook.run("""
import dataclasses, multiprocessing
type Number = int | float
@dataclasses.dataclass
class Link:
    value: Number
    rest: Link | None = None
def double(link: Link) -> Undefined: return link.value * 2
""")
    body = "with multiprocessing.get_context('spawn').Pool(1) as pool: pool.apply(double, [Link(j)])"
    assert mapped(notebook, body, "j in [4]") == [8]
