"""The libraries' files are leaves, and their rows name classes that exist."""

import importlib.util
import os
import pkgutil
import subprocess
import sys

import pytest

from nbgpu import _libraries
from tests.kernel import ROOT
from tests.stories.libraries import OFFLINE

FILES = [each.name for each in pkgutil.iter_modules(_libraries.__path__)]

# The modules that define the classes in the rows, where importing the package does not.
INNER_MODULES = {
    "accelerate": ["hooks", "utils.offload"],
    "beartype": ["door"],
    "matplotlib": ["pyplot", "backends.backend_pdf"],
    "numpy": ["random"],
    "PIL": ["Image", "ImageDraw"],
    "pyarrow": ["parquet"],
    "pydantic": ["main", "validate_call_decorator"],
    "rich": ["progress"],
    "sklearn": ["neighbors"],
    "torch": ["_dynamo", "utils.tensorboard"],
    "transformers": ["tokenization_utils_base", "processing_utils", "pipelines"],
    "IPython": ["display"],
}

LACKING_CLASSES = """
import gc, importlib, sys
from nbgpu._util import libraries
package, *inner = sys.argv[1:]
libraries.load(package)
tables = [each for each in gc.get_objects() if issubclass(type(each), libraries.ClassTable)]
named = {name for table in tables for home, name in table.rows if home == package}
for name in [package, *(f"{package}.{each}" for each in inner)] if named else ():
    importlib.import_module(name)
classes = [object]
for cls in classes:
    classes += [each for each in type.__subclasses__(cls) if each.__base__ is cls]
print(*named - {cls.__name__ for cls in classes if libraries.package_of(cls) == package})
"""
# Older or newer versions of these libraries have them.
IN_OTHER_VERSIONS = {"bool_", "bool"}


def output_of(code, *arguments, home):
    env = {**os.environ, **OFFLINE, "PYTHONPATH": str(ROOT), "KERAS_HOME": str(home)}
    run = subprocess.run([sys.executable, "-c", code, *arguments], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()


def test_no_file_is_loaded_with_nbgpu_and_none_imports_its_library(tmp_path):
    code = f"""
import importlib, sys, nbgpu
print(*(name for name in sys.modules if name.startswith("nbgpu._libraries.")))
files = set({FILES}) - sys.modules.keys() - {{"numpy"}}
for name in files:
    importlib.import_module(f"nbgpu._libraries.{{name}}")
print(*(files & sys.modules.keys()))
"""
    assert output_of(code, home=tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("package", FILES)
def test_each_class_that_a_row_names_exists(package, tmp_path):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    lacking = output_of(LACKING_CLASSES, package, *INNER_MODULES.get(package, ()), home=tmp_path)
    assert set(lacking) <= IN_OTHER_VERSIONS
