"""Models whose hooks or `device_ids` name GPUs, in workers that have other GPUs than the notebook."""

import pytest

from tests.conftest import has_gpu
from tests.kernel import IMPORT_FAKE_NVML, Notebook
from tests.stories import inside
from tests.stories.libraries import needs

pytestmark = [pytest.mark.slow, needs("accelerate")]

# Real hooks on weights that are at `home`. Their numbers are then set as a machine with more GPUs would.
MODELS = """
import torch
from accelerate import dispatch_model

def hooked(home, first, second):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
    model[1].weight = model[0].weight
    model = dispatch_model(model, {"0": home, "1": home}, force_hooks=True)
    x = torch.randn(4, 600, device=home)
    expected = model(x).sum().item()
    model.hf_device_map = {"0": first, "1": second}
    for part, place in [(model, first), (model[0], first), (model[1], second)]:
        part._hf_hook.execution_device = place
    return model, x, expected

def places(model):
    return [part._hf_hook.execution_device for part in model], list(model.hf_device_map.values())

def parallel(module, ids):
    model = torch.nn.DataParallel(module)
    model.dim, model.device_ids, model.output_device = 0, ids, ids[-1]
    model.src_device_obj = torch.device("cuda", ids[0])
    return model

def numbers(model):
    return model.device_ids, model.output_device, str(model.src_device_obj)
"""


@pytest.fixture(scope="module")
def four_gpus(tmp_path_factory):
    if has_gpu():
        pytest.skip("torch would start CUDA on the real GPU")
    kernel = Notebook(tmp_path_factory.mktemp("split"), {"CUDA_VISIBLE_DEVICES": None})
    kernel.run(IMPORT_FAKE_NVML)
    kernel.run("import nbgpu\nfake_nvml.install()")
    kernel.run(MODELS)
    yield kernel
    kernel.close()


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("on-cpu"), {"CUDA_VISIBLE_DEVICES": "-1"})
    kernel.run("import nbgpu\n%gpu_pool -n 1")
    kernel.run(MODELS)
    yield kernel
    kernel.close()


@pytest.mark.parametrize(
    ("pool", "sent", "arrived"),
    [
        ("-n 1", [0, 1], [0, 0]),
        ("-n 1", [1, 1], [0, 0]),
        ("-n 1", ["cuda", "cuda:3"], ["cuda", "cuda:0"]),
        ("-n 1", [2, "cpu"], [0, "cpu"]),
        ("--gpus 2,3 --gpus-per-worker 2", [0, 1], [0, 1]),
        ("--gpus 2,3 --gpus-per-worker 2", [2, 3], [0, 1]),
        ("--gpus 2,3 --gpus-per-worker 2", ["cuda:0", "cuda:2"], ["cuda:0", "cuda:1"]),
        ("--gpus 2,3 --gpus-per-worker 2", [1, 1], [1, 1]),
    ],
)
def test_hooks_and_devices_name_the_workers_gpus(four_gpus, pool, sent, arrived):
    four_gpus.run(f"%gpu_pool {pool}\nmodel, *_ = hooked('cpu', *{sent})")
    four_gpus.run("named = lambda p: torch.device('cuda', p) if type(p) is int else torch.device(p)")
    four_gpus.run(f"devices = [*map(named, {sent})]")
    four_gpus.run("%%gpu_map i in range(2) -o r\nplaces(model), [*map(str, devices)]")
    texts = [f"cuda:{place}" if type(place) is int else place for place in arrived]
    assert four_gpus.value("list(r)") == [((arrived, arrived), texts)] * 2
    assert four_gpus.value("list(nbgpu.map(places, [model]))") == [(arrived, arrived)]
    assert four_gpus.value("places(model)") == (sent, sent)


@pytest.mark.parametrize(
    ("pool", "ids", "arrived"),
    [
        ("--gpus 2,3 --gpus-per-worker 2", [0, 1], ([0, 1], 1, "cuda:0")),
        ("--gpus 2,3 --gpus-per-worker 2", [1, 0], ([1, 0], 0, "cuda:1")),
        ("--gpus 2,3 --gpus-per-worker 2", [0, 1, 2, 3], ([0, 1], 1, "cuda:0")),
        ("--gpus 1", [1, 0], ([0], 0, "cuda:0")),
    ],
)
def test_data_parallel_uses_each_of_the_workers_gpus_once(four_gpus, pool, ids, arrived):
    four_gpus.run(f"%gpu_pool {pool}\nmodel = parallel(torch.nn.Linear(2, 2), {ids})")
    assert four_gpus.value("list(nbgpu.map(lambda i: numbers(model), [0]))") == [arrived]


@pytest.mark.parametrize("pool", ["--gpus 0,1", "--gpus 2,3 --gpus-per-worker 2"])
def test_a_whole_loops_values_land_on_the_gpu_that_its_variables_name(four_gpus, pool):
    four_gpus.run(f"%gpu_pool {pool}\ndevice = torch.device('cuda:3')\nmake = lambda: (device, os.getpid())")
    four_gpus.run("import os\nmade = []")
    four_gpus.run("%%gpu_map\nfor i in range(2):\n    made.append(make())")
    assert four_gpus.value("[(str(at), pid == os.getpid()) for at, pid in made]") == [("cuda:3", False)] * 2
    assert four_gpus.value("str(nbgpu.map(lambda i: device, [0])[0])") != "cuda:3"


def test_a_split_result_is_gathered_on_a_gpu_of_the_pool(four_gpus):
    four_gpus.run("%gpu_pool --gpus 2,3 --gpus-per-worker 2")
    four_gpus.run("make = lambda i: (hooked('cpu', 0, 1)[0], parallel(torch.nn.Linear(2, 2), [0, 1]))")
    four_gpus.run("(a, b), (c, d) = nbgpu.map(make, [0]) + nbgpu.map(make, [0], to='cpu')")
    assert four_gpus.value("places(a), numbers(b)") == (([2, 2], [2, 2]), ([2], 2, "cuda:2"))
    assert four_gpus.value("places(c), numbers(d)") == ((["cpu"] * 2, ["cpu"] * 2), ([], "cpu", "cpu"))
    assert four_gpus.value("d(c(torch.ones(600))[:2]).shape == (2,)")
    four_gpus.run("%%gpu_map\nfor i in range(2):\n    a, b = make(i)")
    assert four_gpus.value("places(a), numbers(b)") == (([2, 2], [2, 2]), ([2], 2, "cuda:2"))


@pytest.mark.parametrize(
    "cell",
    [
        "%%gpu_map i in range(2) -o r --checkpoint {}\nmake(i)",
        "%%gpu_map --checkpoint {}\nr = []\nfor i in range(2):\n    r.append(make(i))",
    ],
    ids=["heading", "loop"],
)
def test_a_saved_model_names_the_gpu_that_it_is_resumed_on(four_gpus, tmp_path, cell):
    four_gpus.run("""import os
make = lambda i: (hooked('cpu', 0, 'cuda:1')[0], parallel(torch.nn.Linear(2, 2), [0, 1]), os.getpid())
""")
    four_gpus.run("%gpu_pool --gpus 2,3 --gpus-per-worker 2")
    four_gpus.run(cell.format(tmp_path))
    made_by = four_gpus.value("r[1][2]")
    four_gpus.run("%gpu_pool --gpus 1\ndel r")
    four_gpus.run(cell.format(tmp_path))
    four_gpus.run("a, b, pid = r[1]")
    assert four_gpus.value("places(a), numbers(b)") == (([1, "cuda:1"],) * 2, ([1], 1, "cuda:1"))
    assert four_gpus.value("pid") == made_by
    assert not any(b"nbgpu._" in path.read_bytes() for path in tmp_path.rglob("*.pkl"))


def test_a_saved_model_runs_when_it_is_resumed_on_the_host(four_gpus, tmp_path):
    four_gpus.run(f"""%gpu_pool --gpus 1
make = lambda i: parallel(hooked('cpu', 0, 0)[0], [0])
there, here = (nbgpu.map(make, [0], checkpoint={str(tmp_path)!r}, to=to)[0] for to in (None, 'cpu'))
_, x, expected = hooked('cpu', 0, 0)
""")
    assert four_gpus.value("numbers(there), numbers(here)") == (([1], 1, "cuda:1"), ([], "cpu", "cpu"))
    assert four_gpus.value("places(here.module)") == (["cpu"] * 2,) * 2
    assert four_gpus.value("here(x).sum().item()") == pytest.approx(four_gpus.value("expected"), rel=1e-3)
    assert four_gpus.value("here.module.to(torch.float64) is here.module")


def test_an_item_that_its_input_changes_later_is_kept_with_its_numbers(four_gpus):
    four_gpus.run("""%gpu_pool --gpus 2,3 --gpus-per-worker 2
def models():
    yield (model := hooked('cpu', 2, 3)[0])
    model.hf_device_map = {}
r = nbgpu.map(places, models())
""")
    assert four_gpus.value("list(r)") == [([0, 1], [0, 1])]
    assert four_gpus.value("places(r.to_frame().item[0])") == ([2, 3], [2, 3])


def run_everywhere(notebook, home):
    """Run a model whose hooks say 0 and 1: copied, shared, and in a whole loop."""
    notebook.run(f"model, x, expected = hooked({home!r}, 0, 1)\nmodel._hf_hook.input_device = None")
    for cell in [
        "%%gpu_map i in range(5) -o r\nmodel(x).sum().item()",
        "%%gpu_map i in range(5) -o r --share model\nmodel(x).sum().item()",
        "%%gpu_map\nr = []\nfor i in range(5):\n    r.append(model(x).sum().item())",
    ]:
        assert "`model" not in notebook.run(cell).text  # No warning says that it has changed.
        assert notebook.value("list(r)") == pytest.approx([notebook.value("expected")] * 5, rel=1e-3)
    assert notebook.value("places(model)") == ([0, 1], [0, 1])


def test_models_from_several_gpus_run_in_a_worker_without_any(on_cpu):
    run_everywhere(on_cpu, "cpu")
    on_cpu.run("model = parallel(model, [0, 1])")
    assert on_cpu.value("nbgpu.map(lambda i: model(x).sum().item(), [0])[0]") == pytest.approx(
        on_cpu.value("expected"), rel=1e-3
    )


@pytest.mark.parametrize(
    "cell",
    ["%%gpu_map i in range(6) -o r\nrun(i)", "%%gpu_map\nr = []\nfor i in range(6):\n    r.append(run(i))"],
    ids=["heading", "loop"],
)
def test_running_a_hooked_model_does_not_cost_a_new_copy(four_gpus, cell):
    four_gpus.run("""%gpu_pool --gpus none -n 1
class Stamp:
    def __reduce__(self):
        return eval, ("__import__('uuid').uuid4().hex",)
model, x, _ = hooked('cpu', 'cpu', 'cpu')
model.stamp, model._hf_hook.input_device = Stamp(), None
def run(i):
    found = model._hf_hook.input_device, model._hf_hook.skip_keys
    model(x)
    if i == change_at:
        model._hf_hook.skip_keys = "mask"
    return model.stamp, found
change_at = None
""")
    four_gpus.run(cell)
    assert four_gpus.value("len({stamp for stamp, _ in r}), {found for _, found in r}") == (1, {(None, None)})
    four_gpus.run("change_at = 2\nr = nbgpu.map(run, range(6))")
    assert four_gpus.value("len({stamp for stamp, _ in r}), {found for _, found in r}") == (2, {(None, None)})


def test_an_items_choice_of_gpu_ends_with_it(four_gpus):
    four_gpus.run("%gpu_pool --gpus 2,3 --gpus-per-worker 2")
    four_gpus.run(f"%%gpu_all{inside.CURRENT_GPU_IN_SYS}")
    four_gpus.run("""import sys
def choose(i):
    found, sys.chosen = sys.chosen, 1 - sys.chosen
    return found
""")
    assert four_gpus.value("list(nbgpu.map(choose, range(3)))") == [0, 0, 0]
    four_gpus.run("%%gpu_all\nchoose(0)")
    assert four_gpus.value("list(nbgpu.map(choose, range(3)))") == [1, 1, 1]
    four_gpus.run("%gpu_pool stop")


def test_offloaded_tied_weights_are_not_looked_up_by_the_notebooks_addresses(on_cpu):
    on_cpu.run("""
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
model[1].weight = model[0].weight
model = dispatch_model(model, {"0": "disk", "1": "disk"}, offload_dir="weights")
x = torch.ones(8)
r = nbgpu.map(lambda i: (len(model[1]._hf_hook.tied_params_map), model(x).tolist()), range(2))
""")
    assert on_cpu.value("len(model[1]._hf_hook.tied_params_map)") > 0
    assert on_cpu.value("list(r)") == [(0, pytest.approx(on_cpu.value("model(x).tolist()"), abs=1e-5))] * 2


def generate(notebook, home):
    """Have a transformer whose every hook says 1 generate in the workers. Gives its hooks' places there."""
    notebook.run(f"""
from transformers import GPT2Config, GPT2LMHeadModel
config = GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0)
blocks = ["lm_head", *(f"transformer.{{name}}" for name in ("wte", "wpe", "drop", "h", "ln_f"))]
model = dispatch_model(GPT2LMHeadModel(config).eval(), dict.fromkeys(blocks, {home!r}), force_hooks=True)
prompt = torch.tensor([[1, 2, 3]], device={home!r})
write = lambda: model.generate(prompt, max_new_tokens=3, do_sample=False, pad_token_id=0).tolist()
hooks = lambda: [part._hf_hook for part in model.modules() if hasattr(part, "_hf_hook")]
expected = write()
model.hf_device_map = dict.fromkeys(blocks, 1)
for hook in hooks():
    hook.execution_device = 1
r = nbgpu.map(lambda i: (write(), {{hook.execution_device for hook in hooks()}}), range(3))
""")
    assert notebook.value("[text for text, _ in r]") == [notebook.value("expected")] * 3
    return notebook.value("r[0][1]")


@needs("transformers")
def test_a_transformer_from_gpu_1_generates_on_the_cpu(on_cpu):
    assert generate(on_cpu, "cpu") == {"cpu"}


@pytest.mark.gpu
@needs("transformers")
def test_a_transformer_from_gpu_1_generates_on_the_workers_gpu(notebook):
    notebook.run(MODELS)
    assert generate(notebook, 0) == {0}


@pytest.mark.gpu
def test_a_model_whose_hooks_say_0_and_1_runs_on_one_gpu_and_comes_home(notebook):
    notebook.run(MODELS)
    run_everywhere(notebook, 0)
    notebook.run("here, there = nbgpu.map(lambda i: model, [0]) + nbgpu.map(lambda i: model, [0], to='cpu')")
    assert notebook.value("places(here), places(there)") == (([0, 0], [0, 0]), (["cpu"] * 2, ["cpu"] * 2))
    assert notebook.value("[here(x).sum().item(), there(x.cpu()).sum().item()]") == pytest.approx(
        [notebook.value("expected")] * 2, abs=0.1
    )


@pytest.mark.gpu
def test_data_parallel_from_two_gpus_trains_on_one(notebook):
    notebook.run(MODELS)
    notebook.run("model = parallel(torch.nn.Linear(2, 1).cuda(), [1, 0])")
    notebook.run("""%%gpu_map i in range(3) -o r
model(torch.ones(4, 2)).sum().backward()
numbers(model), model.module.weight.grad.tolist()
""")
    assert notebook.value("list(r)") == [(([0], 0, "cuda:0"), [[4, 4]])] * 3


@pytest.mark.gpu
def test_a_model_saved_from_the_gpu_runs_where_it_is_resumed(notebook, tmp_path):
    notebook.run(MODELS)
    notebook.run(f"""
make = lambda i: parallel(hooked(0, 0, 0)[0], [0])
_, on_gpu, on_host = (
    nbgpu.map(make, [0], checkpoint={str(tmp_path)!r}, to=to)[0] for to in (None, None, "cpu")
)
_, x, expected = hooked(0, 0, 0)
""")
    assert notebook.value("[on_gpu(x).sum().item(), on_host(x.cpu()).sum().item()]") == pytest.approx(
        [notebook.value("expected")] * 2, abs=0.1
    )
