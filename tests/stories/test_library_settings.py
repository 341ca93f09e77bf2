"""An item computes with the settings that the notebook has given its libraries."""

import pytest

from tests.stories.libraries import needs, own_kernel
from tests.stories.loop import check_a_setting_arrives, mapped


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, pool_options):
    yield from own_kernel(tmp_path_factory.mktemp("settings"), pool_options)


def setting(name, imports, read, change, undo):
    library = imports.split()[1].partition(".")[0].rstrip(",")
    slow = [pytest.mark.slow] if library in ("transformers", "jax", "keras") else []
    return pytest.param(imports, read, change, undo, id=name, marks=[needs(library), *slow])


SETTINGS = [
    setting(
        "NumPy's errors",
        "import numpy as np",
        "np.geterr()['divide']",
        "np.seterr(divide='raise')",
        "np.seterr(divide='warn')",
    ),
    setting(
        "NumPy's printing",
        "import numpy as np",
        "str(np.array([1 / 3])), str(np.array([7]))",
        "np.set_printoptions(precision=2, formatter={'int': lambda n: f'#{n}'})",
        "np.set_printoptions(precision=8)",
    ),
    setting(
        "decimal",
        "import decimal",
        "str(decimal.Decimal(2) / 3), decimal.getcontext().traps[decimal.Overflow]",
        "decimal.setcontext(decimal.Context(prec=3, rounding=decimal.ROUND_DOWN, traps=[]))",
        "decimal.setcontext(decimal.Context())",
    ),
    setting(
        "pandas",
        "import pandas as pd",
        "pd.Series([1 / 3]).to_string()",
        "pd.options.display.float_format = '{:.1%}'.format",
        "pd.reset_option('display.float_format')",
    ),
    setting(
        "scikit-learn",
        "import sklearn.preprocessing",
        "type(sklearn.preprocessing.StandardScaler().fit_transform([[1.0], [2.0]])).__name__",
        "sklearn.set_config(transform_output='pandas')",
        "sklearn.set_config(transform_output='default')",
    ),
    setting(
        "matplotlib's style",
        "import matplotlib.style",
        "matplotlib.rcParams['axes.facecolor'], matplotlib.colors.to_hex('C0')",
        "matplotlib.style.use('ggplot')",
        "matplotlib.style.use('default')",
    ),
    setting(
        "matplotlib's fonts",
        "import matplotlib",
        "matplotlib.rcParams['font.serif'][0]",
        "matplotlib.rcParams['font.serif'].insert(0, 'Mine')",
        "matplotlib.rcParams['font.serif'].remove('Mine')",
    ),
    setting(
        "Optuna",
        "import optuna",
        "optuna.logging.get_verbosity()",
        "optuna.logging.set_verbosity(optuna.logging.ERROR)",
        "optuna.logging.set_verbosity(optuna.logging.INFO)",
    ),
    setting(
        "transformers",
        "from transformers import logging as hf",
        "hf.get_verbosity(), hf.is_progress_bar_enabled()",
        "hf.set_verbosity_error(); hf.disable_progress_bar()",
        "hf.set_verbosity_warning(); hf.enable_progress_bar()",
    ),
    setting(
        "JAX",
        "import jax",
        "str(jax.numpy.result_type(float)), jax.config.jax_numpy_rank_promotion",
        "jax.config.update('jax_enable_x64', True); jax.config.update('jax_numpy_rank_promotion', 'raise')",
        "jax.config.update('jax_enable_x64', False); jax.config.update('jax_numpy_rank_promotion', 'allow')",
    ),
    setting(
        "Keras",
        "import keras",
        "keras.layers.Dense(1).compute_dtype, keras.config.floatx()",
        "keras.config.set_floatx('float64'); keras.config.set_dtype_policy('mixed_bfloat16')",
        "keras.config.set_floatx('float32'); keras.config.set_dtype_policy('float32')",
    ),
]


@pytest.mark.parametrize(("imports", "read", "change", "undo"), SETTINGS)
def test_a_setting_comes_from_the_notebook_alone(notebook, imports, read, change, undo):
    notebook.run(imports)
    usual = notebook.value(read)
    check_a_setting_arrives(notebook, read, change, undo, usual)
    assert mapped(notebook, f"seen = {read}\n{change}\nseen", "j in range(6)") == [usual] * 6


@needs("pandas", "sklearn", "joblib")
def test_with_blocks_around_a_call_act_on_its_items(notebook):
    notebook.run("""
import decimal, joblib, numpy as np, pandas as pd, sklearn
def read(j):
    return np.geterr()["over"], pd.options.display.max_rows, sklearn.get_config()["assume_finite"]
with np.errstate(over="raise"), pd.option_context("display.max_rows", 5):
    with sklearn.config_context(assume_finite=True):
        inside = nbgpu.map(read, range(4))
        by_joblib = joblib.Parallel(backend="nbgpu", batch_size=1)(joblib.delayed(read)(j) for j in range(12))
""")
    assert notebook.value("list(inside) + by_joblib") == [("raise", 5, True)] * 16
    assert notebook.value("list(nbgpu.map(read, range(4)))") == [("warn", 60, False)] * 4


@pytest.mark.slow
@needs("jax")
def test_a_new_worker_opens_a_jax_array_with_the_notebooks_precision(notebook):
    notebook.run("import jax\njax.config.update('jax_enable_x64', True)\nW = jax.numpy.ones(3)")
    try:
        cell = notebook.run("""
with jax.default_device(jax.devices()[0]):
    r = nbgpu.map(lambda j: str(W.dtype), [0], isolate=True)""")
    finally:
        notebook.run("jax.config.update('jax_enable_x64', False)")
    assert notebook.value("list(r)") == ["float64"] and "Warning" not in cell.stderr


@needs("matplotlib")
def test_figures_use_the_notebooks_own_colour_map_but_not_its_backend(notebook):
    cell = notebook.run("""
import matplotlib, matplotlib.pyplot as plt, numpy as np
matplotlib.colormaps.register(matplotlib.colors.ListedColormap(["red", "blue"], name="mine"))
colours = matplotlib.cycler(color=np.eye(3))
def draw(j):
    matplotlib.rcParams["axes.prop_cycle"] = matplotlib.cycler(color=np.eye(3)[::-1])
    return plt.imshow([[0, 1]]).cmap.name, "inline" in plt.get_backend()
with matplotlib.rc_context({"image.cmap": "mine", "backend": "pdf", "axes.prop_cycle": colours}):
    r = nbgpu.map(draw, range(3))
""")
    assert notebook.value("list(r)") == [("mine", True)] * 3
    assert "Warning" not in cell.stderr


def test_a_setting_that_cannot_travel_is_named_once_and_the_others_arrive(notebook):
    cell = notebook.run("""
import threading, numpy as np
def guarded(lock): return lambda x: (lock, str(x))[1]
with np.printoptions(precision=3, formatter={"float": guarded(threading.Lock())}):
    r = nbgpu.map(lambda j: str(np.array([1 / 3])), range(6))
""")
    assert notebook.value("list(r)") == ["[0.333]"] * 6
    assert cell.stderr.count("numpy's setting `formatter` cannot be carried") == 1
    assert mapped(notebook, "str(np.array([0.5]))") == ["[0.5]"] * 3


def test_a_function_in_a_setting_sees_the_notebooks_latest_values(notebook):
    notebook.run("import numpy as np\nnp.set_printoptions(formatter={'int': lambda n: f'{n}{unit}'})")
    try:
        for unit in ("s", "m"):
            notebook.run(f"unit = {unit!r}")
            assert mapped(notebook, "str(np.array([j]))", "j in [1]") == [f"[1{unit}]"]
    finally:
        notebook.run("np.set_printoptions()")


@needs("pandas")
def test_a_worker_imports_no_library_for_its_settings(notebook):
    notebook.run("""
import pandas as pd
def read(j):
    was_imported = "pandas" in sys.modules
    import pandas
    return was_imported, pandas.options.display.width
with pd.option_context("display.width", 33):
    r = nbgpu.map(read, [0], isolate=True)
""")
    assert notebook.value("list(r)") == [(False, 33)]


@pytest.mark.local
def test_an_items_imports_warn_and_fail_at_its_own_line(notebook):
    source = "import warnings\nwarnings.warn('is old', stacklevel=2)\nraise ValueError('is broken')"
    (notebook.folder / "old.py").write_text(source)
    cell = notebook.fail("%%gpu_map j in [0] -o r\nimport old")
    assert "UserWarning: is old\n[item 0]   import old\n" in cell.stderr
    assert cell.message == "is broken" and "importlib" not in cell.traceback


@pytest.fixture
def fresh(tmp_path, pool_options):
    yield from own_kernel(tmp_path, pool_options)


def test_setup_cells_and_modules_that_make_settings(fresh):
    read = "decimal.getcontext().prec"
    (fresh.folder / "in_both.py").write_text(f"import decimal\n{read} = 5\ndef read(): return {read}")
    (fresh.folder / "in_items.py").write_text(f"import decimal\n{read} = 6")

    fresh.run(f"import decimal, in_both\n{read} = 28")
    assert mapped(fresh, "in_both.read()", "j in range(6)") == [28] * 6
    assert mapped(fresh, f"import in_items\nseen = {read}\n{read} = 1\nseen", "j in range(6)") == [6] * 6
    fresh.run(f"{read} = 7")
    assert mapped(fresh, read, "j in range(6)") == [7] * 6

    fresh.run(f"%%gpu_setup\n{read} = 8")
    fresh.run(f"{read} = 9\ndecimal.getcontext().capitals = 0")
    body = f"seen = {read}, decimal.getcontext().capitals\n{read} = 1\nseen"
    assert mapped(fresh, body, "j in range(6)") == [(8, 0)] * 6
    assert mapped(fresh, body, "--isolate j in [0]") == [(8, 0)]


@pytest.mark.slow
@needs("transformers")
def test_a_variable_of_the_workers_own_wins(new_notebook):
    notebook = new_notebook(TRANSFORMERS_VERBOSITY=None, HF_HUB_OFFLINE="1")
    notebook.run("%gpu_pool -n 1 --env TRANSFORMERS_VERBOSITY=error\nfrom transformers import logging as hf")
    assert mapped(notebook, "hf.get_verbosity()", "j in [0]") == [40]
