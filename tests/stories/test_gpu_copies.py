"""CUDA data that serves one item after another, with and without `--share`."""

import pytest

from tests.kernel import wait_until
from tests.stories.test_copy_reuse import COUNTED, openings

pytestmark = pytest.mark.gpu

MODEL = "import torch\nnet = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8))).cuda()"
MODEL_MIB = 128
HELD = "torch.cuda.memory_allocated() >> 20"


@pytest.fixture(params=["", "host"], ids=["ipc", "host"])
def routed(notebook, request):
    notebook.run(f"import torch; os.environ['NBGPU_TRANSFER'] = {request.param!r}")
    yield notebook
    notebook.run("del os.environ['NBGPU_TRANSFER']")


@pytest.mark.parametrize("count", [5, 3_000_001])
@pytest.mark.parametrize(
    "change",
    [
        "X.data[-1] += 1",
        "X[[0, 2]] = X[[2, 0]]",
        "X.view(torch.uint8)[9] ^= 128",
        "X.neg_()",
        "X.resize_(len(X) + 1000).fill_(1)",
        "sys.held_rows = X[1:]",
        "with torch.cuda.stream(torch.cuda.Stream()): torch.cuda._sleep(1 << 22); X.zero_()",
    ],
)
def test_no_write_reaches_another_item(routed, change, count):
    routed.run(f"X = torch.arange({count}, device='cuda', dtype=torch.float64)")
    body = f"""
vars(sys).pop("held_rows", X.clone()).add_(1)
is_new = torch.equal(X, torch.arange({count}, device='cuda', dtype=torch.float64))
if j % 3 != 1:
    {change}
is_new"""
    routed.run(f"%%gpu_map j in range(12) -o r{body}")
    assert routed.value("list(r), X[:3].tolist()") == ([True] * 12, [0, 1, 2])


def test_a_fused_optimizer_trains_every_item_from_the_same_start(routed):
    routed.run(MODEL + "\nnet(torch.ones(2048, device='cuda')).sum().backward()")
    routed.run("adam = torch.optim.Adam(net.parameters(), fused=True)\nadam.step()")
    routed.run("%%gpu_map j in range(8) -o r\nadam.step()\nnet[0].weight.sum().item()")
    routed.run("adam.step()")
    assert routed.value("set(r) == {net[0].weight.sum().item()}")


@pytest.mark.parametrize("first", ["", "net.eval()"])
def test_a_model_that_items_read_is_held_once(routed, first):
    routed.run(MODEL + COUNTED + "thing = Counted('thing', net)")
    forward = "with torch.no_grad(): y = thing.content(torch.ones(2048, device='cuda'))"
    body = f"{first}\n{forward}\n{HELD}, y.sum().item()"
    routed.run(f"%%gpu_map j in range(8) -o r\n{body}")
    assert routed.value("max(held for held, _ in r)") < MODEL_MIB * 1.5
    assert routed.value("{y for _, y in r} == {net(torch.ones(2048, device='cuda')).sum().item()}")
    assert first or openings(routed, "thing") <= 2


def test_cupy_arrays_are_restored(routed):
    pytest.importorskip("cupy")
    routed.run("import cupy\nC = cupy.zeros(1 << 20)")
    routed.run("%%gpu_map j in range(8) -o r\nseen = float(C.sum())\nif j % 2: C[j] = 1\nseen")
    assert routed.value("list(r)") == [0] * 8


def test_a_worker_on_the_notebooks_gpu_reads_a_shared_model_in_place(notebook):
    notebook.run(MODEL)
    cell = notebook.run(f"%%gpu_map j in range(4) -o r --share net\n{HELD}, net[j].weight")
    assert notebook.value("max(held for held, _ in r)") < 8 and "Warning" not in cell.text
    assert (
        notebook.value("[torch.equal(weight, net[j].weight) for j, (_, weight) in enumerate(r)]")
        == [True] * 4
    )


def test_a_write_to_a_shared_tensor_is_reported_and_not_kept_by_a_worker(routed):
    routed.run("X = torch.zeros(5_000_000, device='cuda')")
    assert "changed `X`" in routed.run("%%gpu_map j in range(4) --share X\nX.data[j] = 1").text
    routed.run("X.zero_()")
    cell = routed.run("%%gpu_map j in range(8) -o r --share X\nX.sum().item()")
    assert routed.value("list(r)") == [0] * 8 and "Warning" not in cell.text


def test_another_gpus_worker_keeps_a_shared_tensor_until_it_changes(new_notebook):
    notebook = new_notebook(NBGPU_TRANSFER="host")
    notebook.run("%gpu_pool -n 1\nimport nbgpu, torch\nX = torch.ones(1 << 24, device='cuda')")
    notebook.run("""
def look(share=["X"]):
    allocated = lambda: torch.cuda.memory_stats()["allocated_bytes.large_pool.allocated"] >> 20
    return nbgpu.map(lambda _: (X[-1].item(), allocated()), [0], share=share)[0]""")
    assert notebook.value("look(), look()") == ((1, 64), (1, 64))
    notebook.run("X.data[-1] = 2")
    assert notebook.value("look()") == (2, 128)
    notebook.run("del X")
    wait_until(lambda: notebook.value(f"nbgpu.map(lambda _: {HELD}, [0])[0]") == 0)


def test_a_model_that_cannot_be_held_twice_is_named_before_any_item_and_runs_shared(new_notebook):
    notebook = new_notebook()
    notebook.run("%gpu_pool -n 1\nimport nbgpu, torch\nsize = int(torch.cuda.mem_get_info()[0] * 0.06)")
    notebook.run("parts = [torch.ones(size, dtype=torch.uint8, device='cuda') for _ in range(10)]")
    body = "open('ran', 'w').close()\nint(parts[j][-1])"
    cell = notebook.fail(f"%%gpu_map j in range(3)\n{body}")
    assert "--share parts" in cell.message and not (notebook.folder / "ran").exists()
    notebook.run(f"%%gpu_map j in range(3) -o r --share parts\n{body}")
    assert notebook.value("list(r)") == [1] * 3
