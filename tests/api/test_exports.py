"""What `help`, an editor and a pickle see of the public names."""

import inspect
import re
import subprocess
import sys

import pytest

import nbgpu
from nbgpu._calls.options import OPTIONS
from tests.kernel import ROOT

EXPORTS = [getattr(nbgpu, name) for name in nbgpu.__all__]
FUNCTIONS = [each for each in EXPORTS if inspect.isfunction(each)] + [
    method
    for kind in (nbgpu.Pool, nbgpu.Job, nbgpu.Results)
    for name, method in vars(kind).items()
    if inspect.isfunction(method) and not name.startswith("_")
]
SCRIPT = """
import nbgpu
def half(n: int) -> float: return n / 2
reveal_type(nbgpu.map(half, range(3), retries=2)[0])
reveal_type(nbgpu.map(half, range(3), background=True).result().completed)
nbgpu.map(half, range(3), retry=2)
nbgpu.map(half, range(3), to="gpu")
"""


def test_every_export_carries_nbgpu_as_its_module():
    assert {each.__module__ for each in EXPORTS + FUNCTIONS} == {"nbgpu"}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_help_names_every_argument(function):
    words = set(re.findall(r"\w+", function.__doc__))
    assert set(inspect.signature(function).parameters) - words <= {"self", "options"}


def test_the_help_of_a_map_explains_every_option():
    assert [name for name in OPTIONS if f"    {name}: " not in nbgpu.map.__doc__] == []


@pytest.mark.slow
def test_a_type_checker_knows_the_options_and_the_result(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "script.py")]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    said = {int(line.split(":")[1]): line for line in reversed(lines) if "script.py:" in line}
    assert re.search(r'is "(builtins.)?float"', said[4]) and re.search(r"dict\[.*int, .*float\]", said[5])
    assert "error" in said[6] and "error" in said[7] and len(said) == 4
