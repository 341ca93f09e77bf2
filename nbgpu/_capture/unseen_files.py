"""Tells whether a call's code seems to use files that nbgpu cannot see: through programs, or databases.

Items that meet in any other file take turns there. These could overwrite each other's, so the default pool
adds no worker for them.
"""

from types import CodeType, FunctionType

from nbgpu._capture.graph import Graph
from nbgpu._code.names import code_facts
from nbgpu._transfer.pickling.definitions import import_path

PACKAGES = frozenset({"subprocess", "pexpect", "ffmpeg", "sqlite3", "_sqlite3", "duckdb", "lmdb"})
CALLS = frozenset({"system", "popen", "getoutput"})  # those of `os`, and what IPython makes of `!command`


def may_use_unseen_files(graph: Graph, body: object) -> bool:
    """`body` is a cell's code, or the function that is mapped."""
    functions = (each for each in [*graph.definitions, *graph.modules.code()] if type(each) is FunctionType)
    codes = [*(each.__code__ for each in functions), *([body] if isinstance(body, CodeType) else [])]
    paths = [*graph.imports, *filter(None, map(import_path, graph.code_met()))]
    names = {name for path in paths for name in path.replace(":", ".").split(".")}
    for facts in map(code_facts, codes):
        names |= (facts.attributes & CALLS) | ((facts.reads | facts.imports) & PACKAGES)
    return not names.isdisjoint(PACKAGES | CALLS)
