"""An item finds what the notebook has put into libraries, also by an import made for its effect."""

import shutil

import pytest

from tests.stories.libraries import needs, own_kernel
from tests.stories.loop import check_like_the_loop, mapped


@pytest.fixture(scope="module")
def patched(tmp_path_factory, pool_options):
    """A kernel whose libraries the tests may spoil."""
    yield from own_kernel(tmp_path_factory.mktemp("patched"), pool_options)


@pytest.mark.parametrize(
    "patch",
    [
        "statistics.mean = lambda data: 7",
        "statistics.mean = max",
        "setattr(statistics, 'mean', functools.partial(min, [-5]))",
        "for name in ['mean']:\n    setattr(statistics, name, lambda data: OFFSET[0])",
        "def fix():\n    import statistics as s\n    s.mean = sum\nfix()",
        "@functools.wraps(mean)\ndef doubled(data): return 2 * mean(data)\nstatistics.mean = doubled",
        "%%time\nstatistics.mean = len",
    ],
)
def test_a_patched_function_arrives_and_goes_again(patched, patch):
    patched.run("import functools, statistics\nmean, OFFSET = statistics.mean, [3]")
    try:
        check_like_the_loop(patched, patch, "repr(statistics.mean([j, 10]))")
        assert patched.value("mapped[0]") != "5"
    finally:
        patched.run("statistics.mean = mean")
    assert mapped(patched, "statistics.mean([0, 10])") == [5] * 3


def test_a_patched_method_shares_the_items_globals(patched):
    patched.run("import torch\nplain, seen = torch.nn.ReLU.forward, []")
    setup = """
        def forward(self, x):
            seen.append(x.item())
            return plain(self, x) + 1
        for cls in [torch.nn.ReLU]:
            cls.forward = forward
    """
    try:
        check_like_the_loop(patched, setup, "torch.nn.ReLU()(torch.tensor(j - 1.0)).item(), seen[-1]")
    finally:
        patched.run("torch.nn.ReLU.forward = plain")


def test_a_flag_of_a_library_arrives(patched):
    setup = "from PIL import Image\nImage.MAX_IMAGE_PIXELS = None"
    check_like_the_loop(patched, setup, "Image.MAX_IMAGE_PIXELS")


def test_a_library_is_patched_only_when_an_item_imports_it(light_notebook, pool_options):
    patched = light_notebook()
    patched.run(f"import sys\n%gpu_pool {pool_options}")
    patched.run("import tabnanny, wave\nGREY = [0.5]\ntabnanny.check = lambda *_: GREY[0]\nwave.FLAG = 1")
    assert mapped(patched, "'tabnanny' in sys.modules or 'wave' in sys.modules") == [False] * 3
    body = "__import__('tab' + 'nanny').check(0), 'wave' in sys.modules"
    assert mapped(patched, body, "j in range(8)") == [(0.5, False)] * 8


def test_a_patch_that_a_setup_cell_repeats_acts_once(patched):
    patch = "import html\nescape = html.escape\nhtml.escape = lambda text: escape(text) + '!'"
    patched.run(patch)
    try:
        patched.run(f"%%gpu_setup\n{patch}")
        assert mapped(patched, "html.escape('a')") == ["a!"] * 3
    finally:
        patched.run("html.escape = escape")


def test_a_patch_that_cannot_be_sent_is_named(patched):
    patched.run("import threading, textwrap\ntextwrap.GUARD = threading.Lock()")
    try:
        text = patched.run("%%gpu_map j in range(4)\ntextwrap.dedent(' a')").stderr
        assert text.count("The notebook's `textwrap.GUARD` cannot be sent") == 1
    finally:
        patched.run("del textwrap.GUARD")


def test_a_pandas_accessor_and_tqdms_methods(patched):
    setup = """
        import pandas as pd
        from tqdm import tqdm
        tqdm.pandas(disable=True)
        @pd.api.extensions.register_series_accessor("stats")
        class Stats:
            def __init__(self, series): self.series = series
            def span(self): return int(self.series.max() - self.series.min())
        column = pd.Series([1, 5])
    """
    check_like_the_loop(patched, setup, "column.progress_apply(lambda x: x * j).stats.span()")


@needs("gymnasium")
def test_registered_environments(patched):
    setup = """
        import gymnasium as gym
        class Hall(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(9)
            def __init__(self, start=0): self.start = start
            def reset(self, *, seed=None, options=None): return self.start + seed, {}
        for n in range(2):
            gym.register(f"Hall-v{n}", entry_point=Hall, kwargs={"start": n}, disable_env_checker=True)
        gym.register("Named-v0", entry_point="__main__:Hall", disable_env_checker=True)
        gym.register(id="Short-v0", entry_point="gymnasium.envs.toy_text:FrozenLakeEnv", max_episode_steps=3)
    """
    body = """
        starts = [gym.make(name).reset(seed=j)[0] for name in ("Hall-v1", "Named-v0")]
        starts, gym.spec("Short-v0").max_episode_steps
    """
    check_like_the_loop(patched, setup, body)


@needs("gymnasium")
@pytest.mark.parametrize("folder", [".", pytest.param("site-packages", marks=pytest.mark.local)])
def test_a_package_that_registers_environments_as_it_is_imported(patched, folder):
    name = "mazes" if folder == "." else "installed_mazes"
    (patched.folder / folder).mkdir(exist_ok=True)
    (patched.folder / folder / f"{name}.py").write_text(
        f"import gymnasium\nclass Maze(gymnasium.Env): pass\ngymnasium.register('{name}-v0', '{name}:Maze')"
    )
    setup = f"""
        import importlib
        sys.path.append({str(patched.folder / folder)!r}), importlib.invalidate_caches()
        import gymnasium as gym
        import {name}
    """
    check_like_the_loop(patched, setup, f"gym.spec('{name}-v0').entry_point")


def test_a_custom_operator(patched):
    setup = """
        import torch
        POWER = 3
        @torch.library.custom_op("story::cube", mutates_args=())
        def cube(x: torch.Tensor) -> torch.Tensor: return x**POWER
        cube.register_fake(lambda x: torch.empty_like(x))
        cube.register_autograd(
            lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2,
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    """
    body = "x = torch.tensor(j + 1.0, requires_grad=True)\n(y := {}(x)).backward()\ny.item(), x.grad.item()"
    check_like_the_loop(patched, setup, body.format("torch.ops.story.cube"))
    check_like_the_loop(patched, "POWER = 2", body.format("cube"))


def test_what_torch_notes_about_a_notebook_class_is_no_patch(patched):
    setup = """
        import torch
        class Doubling(torch.nn.Module):
            def forward(self, x): return 2 * x
        traced = torch.jit.trace(Doubling(), torch.ones(1))
        hook = torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y + 1)
    """
    try:
        check_like_the_loop(patched, setup, "Doubling()(j)")
    finally:
        patched.run("hook.remove()")


@pytest.mark.slow
def test_registered_hugging_face_classes(patched):
    setup = """
        import torch
        from transformers import AutoConfig, AutoModel, PretrainedConfig, PreTrainedModel
        class TinyConfig(PretrainedConfig):
            model_type = "tiny"
        class Tiny(PreTrainedModel):
            config_class = TinyConfig
            def forward(self, x): return x + self.config.shift
        AutoConfig.register("tiny", TinyConfig)
        AutoModel.register(TinyConfig, Tiny)
    """
    check_like_the_loop(patched, setup, "AutoModel.from_config(AutoConfig.for_model('tiny', shift=j))(1)")


def test_an_import_that_enables_a_class(patched):
    setup = "import sklearn.model_selection\nfrom sklearn.experimental import enable_halving_search_cv"
    check_like_the_loop(patched, setup, "sklearn.model_selection.HalvingGridSearchCV(0, {}, factor=j).factor")


def test_an_unused_import_is_not_loaded(patched):
    patched.run("import optuna\nimport torch")
    assert mapped(patched, "torch.ones(1).item(), 'optuna' in sys.modules") == [(1, False)] * 3


@pytest.mark.slow
@needs("Cython")
@pytest.mark.local
@pytest.mark.skipif(shutil.which("gcc") is None, reason="needs a C compiler")
def test_a_function_of_a_cython_cell(patched):
    patched.run("%load_ext Cython")
    patched.run("%%cython\ndef triple(int n): return 3 * n")
    assert mapped(patched, "triple(j)") == [0, 3, 6]


@pytest.mark.parametrize(
    "cell",
    [
        "%%gpu_map j in range(6) -o sizes\nload().size()",
        "%%gpu_map\nsizes = []\nfor j in range(6):\n    sizes.append(load().size())",
    ],
)
def test_a_class_that_only_a_file_names(notebook, cell):
    notebook.run("""import torch
SIZES = [4]
class Base(torch.nn.Module):
    def size(self): return SIZES[0] + len(self.part.parts)
class Part: parts = []
class Head(Base): pass
head = Head()
head.part = Part()
torch.save(head, "head.pt")
def load(): return torch.load("head.pt", weights_only=False)""")
    assert "Warning" not in notebook.run(cell).stderr
    assert notebook.value("list(sizes)") == [4] * 6


def test_such_a_class_comes_home_as_itself_and_is_each_items_own(notebook):
    notebook.run("import pickle\nclass Point: made = []\ndata = pickle.dumps(Point())")
    notebook.run("%%gpu_map j in range(6) -o r\np = pickle.loads(data)\np.made.append(j)\np, len(p.made)")
    assert notebook.value("[(type(p) is Point, count) for p, count in r]") == [(True, 1)] * 6


def test_such_a_class_that_cannot_be_sent_says_why(notebook):
    notebook.run("import pickle, threading\nclass Held: lock = threading.Lock()\ndata = pickle.dumps(Held())")
    cell = notebook.finish(notebook.start("%%gpu_map j in [0]\npickle.loads(data)"))
    assert cell.error == "TransferError" and "Held.lock is a _thread.lock" in cell.message


@pytest.mark.parametrize(
    ("hidden", "body", "lacking"),
    [
        ("json.extra = 1", "json.extra", "has `json.extra`, but the workers do not"),
        ("json.JSONEncoder.extra = lambda _: 1", "json.JSONEncoder().extra()", "`JSONEncoder.extra`"),
        ("torch.library.define('low::f', '() -> int')", "torch.ops.low.f()", "`torch.ops.low.f`"),
        ("sys.modules['made_up'] = type(sys)('made_up')", "import made_up", "a module `made_up`"),
        pytest.param(
            "import gymnasium; gymnasium.register('Unseen-v0', 'json:loads')",
            "__import__('gymnasium').spec('Unseen-v0')",
            "registry['Unseen-v0']`",
            marks=needs("gymnasium"),
        ),
    ],
)
def test_an_error_for_want_of_what_was_not_carried_gets_a_note(patched, hidden, body, lacking):
    patched.run("import json, torch")
    cell = f"%%gpu_map j in [0]\n{body}"
    assert "The notebook has" not in (before := patched.finish(patched.start(cell))).traceback + before.text
    patched.run(f"exec({hidden!r})")
    after = patched.finish(patched.start(cell))
    assert lacking in after.traceback + after.text


@pytest.mark.parametrize(
    ("change", "probe", "undo"),
    [
        ("sys.argv = ['train.py', '--fast']", "sys.argv", "sys.argv = []"),
        ("import mimetypes\nmimetypes.knownfiles.append('own')", "mimetypes.knownfiles[-1]", "pass"),
        ("import mimetypes\nmimetypes.suffix_map['.own'] = '.gz'", "mimetypes.suffix_map['.own']", "pass"),
        ("import torch._dynamo\ntorch._dynamo.config.verbose = True", "torch._dynamo.config.verbose", "pass"),
        ("import mimetypes\nmimetypes.suffix_map.update({'.a': '.b'})", "mimetypes.suffix_map['.a']", "pass"),
        (
            "import string\nfor k in ['hexdigits']: setattr(string, k, string.hexdigits + 'g')",
            "string.hexdigits",
            "pass",
        ),
        ("import random\nseed, random.seed = random.seed, 42", "random.seed", "random.seed = seed"),
    ],
)
def test_an_assignment_into_a_library_arrives(patched, change, probe, undo):
    try:
        check_like_the_loop(patched, change, probe)
    finally:
        patched.run(undo)


def test_a_patch_whose_globals_cannot_be_sent_is_left_out_whole(patched):
    patched.run(
        "import shlex, threading\nquote, lock = shlex.quote, threading.Lock()\nshlex.quote = lambda _: lock"
    )
    try:
        cell = patched.run("%%gpu_map j in [0] -o r\nshlex.quote('a b')")
        assert (
            "`shlex.quote` cannot be sent to the workers, which keep their own: lock is a _thread.lock."
            in cell.stderr
        )
        assert patched.value("list(r)") == ["'a b'"]
    finally:
        patched.run("shlex.quote = quote")


def test_the_classes_that_torch_may_load(patched):
    setup = """
        import argparse, torch
        class Scale: value = 2
        torch.save([Scale(), argparse.Namespace(lr=3)], "safe.pt")
        torch.serialization.add_safe_globals([Scale, argparse.Namespace])
    """
    check_like_the_loop(patched, setup, "scale, args = torch.load('safe.pt')\nscale.value * args.lr * j")


def test_a_patch_that_a_function_of_the_users_module_makes(patched):
    (patched.folder / "compat.py").write_text("import glob\ndef apply(): glob.escape = lambda _: 'escaped'")
    patched.run("import importlib\nimportlib.invalidate_caches()\nimport compat, glob\nescape = glob.escape")
    assert mapped(patched, "glob.escape('a')") == ["a"] * 3
    try:
        check_like_the_loop(patched, "compat.apply()", "glob.escape('a')")
    finally:
        patched.run("glob.escape = escape")


def test_a_patch_that_both_the_notebook_and_the_items_make_once_acts_once(patched):
    (patched.folder / "once.py").write_text("""
import fnmatch as matching
_is_done = False
def translate():
    global _is_done
    if not _is_done:
        plain, _is_done = matching.translate, True
        matching.translate = lambda pattern: plain(pattern) + "(?#own)"
    return matching.translate("a")
""")
    setup = "import importlib\nimportlib.invalidate_caches()\nimport once\nonce.translate()"
    check_like_the_loop(patched, setup, "once.translate()", "j in range(8)")


def test_a_mock_arrives(patched):
    patched.run("import math\nfrom unittest import mock\npatch = mock.patch('math.tau', 1.0)")
    try:
        check_like_the_loop(patched, "patch.start()", "math.tau")
    finally:
        patched.run("patch.stop()")


def test_a_checkpoint_tells_of_a_changed_patch_or_setting(patched):
    cell = "%%gpu_map j in range(2) --checkpoint {}\ncalendar.isleap(j)"
    patched.run("import calendar, decimal")
    for folder, change in enumerate(
        ["calendar.isleap = lambda _: 1", "calendar.isleap = lambda _: 2", "decimal.getcontext().prec = 5"]
    ):
        assert ["Warning" in patched.run(cell.format(folder)).stderr for _ in range(2)] == [False, False]
        patched.run(change)
        assert "has changed since the checkpoint" in patched.run(cell.format(folder)).stderr


def test_a_flag_that_the_users_module_has_set_reaches_a_call_that_does_not_use_it(patched):
    (patched.folder / "flags.py").write_text("import tarfile\ntarfile.ENCODING = 'latin-1'")
    setup = "import importlib, tarfile\nimportlib.invalidate_caches()\nimport flags"
    check_like_the_loop(patched, setup, "tarfile.ENCODING")
