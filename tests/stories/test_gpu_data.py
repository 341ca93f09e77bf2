"""CUDA data on its way to the workers and back, by every route."""

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["", "host", "stream"], ids=["ipc", "host", "stream"])
def routed(notebook, request):
    notebook.run(f"import torch; os.environ['NBGPU_TRANSFER'] = {request.param!r}")
    yield notebook
    notebook.run("del os.environ['NBGPU_TRANSFER']")


def test_the_main_job_twice_after_the_notebook_has_used_cuda(notebook):
    notebook.run(
        "import torch; X = torch.DoubleTensor([[1,3,2,3],[2,3,5,6],[1,2,3,4]]); X.cuda().sum().item()"
    )
    for _ in range(2):
        notebook.run("%%gpu_map j in range(4) -o results\nX.cuda() ** j")
        assert notebook.value("[(r.sum().item(), r.is_cuda) for r in results]") == [
            (total, True) for total in (12, 35, 127, 539)
        ]
    notebook.run("def f(j): return X.cuda() ** j")
    for _ in range(2):
        notebook.run("with nbgpu.Pool(processes=2) as p: r = p.map(f, range(4))")
        assert notebook.value("[(x.sum().item(), str(x.device)) for x in r]") == [
            (total, "cuda:0") for total in (12, 35, 127, 539)
        ]


@pytest.mark.parametrize("count", [10, 500_000, 20_000_000])
def test_each_item_has_its_own_copy_and_its_result_is_the_notebooks(routed, count):
    routed.run(f"X = torch.arange({count}, device='cuda', dtype=torch.float64); part = X[3:7]")
    routed.run("%%gpu_map j in range(6) -o r\nX.add_(j)\nX, part.tolist()")
    assert routed.value("[torch.equal(x, X + j) for j, (x, _) in enumerate(r)]") == [True] * 6
    assert routed.value("[seen for _, seen in r]") == [[3 + j, 4 + j, 5 + j, 6 + j] for j in range(6)]
    assert routed.value("X[:3].tolist()") == [0, 1, 2]
    routed.run("X.data.fill_(7)")
    assert routed.value("list(nbgpu.map(lambda j: X[-1].item(), range(2)))") == [7, 7]


def test_every_kind_of_tensor_makes_the_round_trip(routed):
    routed.run("""
warnings.filterwarnings("ignore", category=UserWarning, message=".*(experimental|beta|invariant)")
base = torch.rand(64, 8, 4, 4, device="cuda")
dtypes = [torch.float8_e4m3fn, torch.bfloat16, torch.half, torch.cdouble, torch.bool, torch.uint16]
dense = [base.to(dtype) for dtype in dtypes]
dense += [base[:, 0], base.mT, base[0, 0, 0, 0], base[:0], base[:1].expand(5, -1, -1, -1)]
dense += [base.to(memory_format=torch.channels_last), base.cfloat().conj()]
sparse = [base[0, 0].to_sparse(), base[0, 0].to_sparse_csr()]
back = nbgpu.map(lambda tensor: tensor, dense + sparse)
def same(a, b):
    values = lambda t: t.to_dense().cpu().to(torch.cdouble)
    alike = (a.device, a.dtype, a.layout) == (b.device, b.dtype, b.layout)
    return alike and torch.equal(values(a), values(b))
""")
    assert routed.value("[same(a, b) for a, b in zip(dense + sparse, back)]") == [True] * 15
    assert routed.value("back[11].is_contiguous(memory_format=torch.channels_last)")


def test_items_train_a_captured_model_with_its_own_adam(routed):
    routed.run("""
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)).cuda()
model[1].weight = model[0].weight
adam = torch.optim.Adam(model.parameters(), fused=True)
x = torch.randn(8, 600, device="cuda")
def train():
    for _ in range(3):
        adam.zero_grad(); loss = model(x).square().mean(); loss.backward(); adam.step()
    return loss.item()
train()
before = model[0].weight.clone()
""")
    routed.run("%%gpu_map i in range(6) -o r\ntrain(), model")
    assert routed.value("torch.equal(model[0].weight, before), r[0][1][0].weight is r[0][1][1].weight") == (
        True,
        True,
    )
    assert routed.value("[loss for loss, _ in r]") == [routed.value("train()")] * 6
    assert routed.value("torch.equal(r[5][1][0].weight, model[0].weight)")


def test_a_recurrent_layer_keeps_its_weights_side_by_side(notebook):
    notebook.run(
        "import torch; rnn = torch.nn.LSTM(8, 16, 2).cuda(); x = torch.randn(5, 3, 8, device='cuda')"
    )
    cell = notebook.run("%%gpu_map i in range(2) -o r\nrnn(x)[0]")
    assert "contiguous" not in cell.text
    assert notebook.value("torch.equal(r[1], rnn(x)[0])")


def test_cupy_arrays_make_the_round_trip(routed):
    pytest.importorskip("cupy")
    routed.run("import cupy; A = cupy.arange(6_000_000.0).reshape(2000, -1)")
    routed.run("%%gpu_map j in range(3) -o r\nA += j\nA, A[:, 1], A[::-1]")
    assert (
        routed.value("[bool((a == A + j).all() and (b == a[:, 1]).all()) for j, (a, b, _) in enumerate(r)]")
        == [True] * 3
    )
    assert routed.value("isinstance(r[0][0], cupy.ndarray), bool((r[0][2] == A[::-1]).all())") == (True, True)
    assert routed.value("type(nbgpu.map(lambda j: A[j], [0], to='cpu')[0]).__module__") == "numpy"


def test_to_settles_where_results_land(routed):
    routed.run("f = lambda n: torch.full([n], 2.0, device=nbgpu.device())")
    routed.run("r = [*nbgpu.map(f, [0, 5, 9_000_000], to='cpu'), *nbgpu.map(f, [0, 5], to='cuda')]")
    assert routed.value("[(t.device.type, t.sum().item()) for t in r]") == [
        *[("cpu", 0), ("cpu", 10), ("cpu", 18_000_000)],
        *[("cuda", 0), ("cuda", 10)],
    ]


def test_results_too_large_for_the_gpu_all_go_to_the_host(notebook):
    notebook.run(
        "import torch; torch.cuda.empty_cache(); nbgpu.map(lambda i: torch.ones(1).cuda(), range(4))"
    )
    notebook.run(
        "filler = torch.empty(torch.cuda.mem_get_info()[0] - (4 << 30), dtype=torch.uint8, device='cuda')"
    )
    cell = notebook.run("%%gpu_map j in range(12) -o r\ntorch.full([32 << 20], float(j), device='cuda')")
    notebook.run("del filler; torch.cuda.empty_cache()")
    assert cell.stderr.count("all of them are on the host") == 1
    assert notebook.value("[(t.device.type, t[-1].item()) for t in r]") == [("cpu", j) for j in range(12)]


def test_a_background_call_has_its_snapshot_of_gpu_memory(notebook):
    notebook.run("import time, torch; X = torch.ones(10_000_000, device='cuda')")
    notebook.run(
        "job = nbgpu.map(lambda j: time.sleep(0.1) or X.max().item(), range(6), background=True); X.zero_()"
    )
    assert notebook.value("list(job.result())") == [1] * 6


def test_items_that_are_slices_of_one_tensor(routed):
    routed.run("X = torch.rand(12_000_000, device='cuda'); parts = [*X.chunk(2), *X[:1000].chunk(10)]")
    assert routed.value(
        "list(nbgpu.map(lambda part: part.max().item(), parts)) == [p.max().item() for p in parts]"
    )
    assert routed.value(
        "list(nbgpu.imap(lambda part: part.max().item(), parts)) == [p.max().item() for p in parts]"
    )


def test_expandable_segments_cannot_be_shared_in_place_and_still_travel(new_notebook):
    notebook = new_notebook(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    notebook.run("import nbgpu, torch; X = torch.rand(20_000_000, device='cuda')")
    assert notebook.value("torch.equal(nbgpu.map(lambda j: X * j, [2])[0], X * 2)")


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_shared_data_that_must_be_copied_is_refused_only_where_the_copy_has_no_room(new_notebook, setting):
    notebook = new_notebook(PYTORCH_CUDA_ALLOC_CONF=setting)
    notebook.run("""
%gpu_pool -n 1
import nbgpu, torch
X = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
nbgpu.map(lambda _: torch.ones(1, device="cuda").sum().item(), [0])  # The worker's context needs room too.
def all_but(mib):
    return torch.empty(torch.cuda.mem_get_info()[0] - (mib << 20), dtype=torch.uint8, device="cuda")
filler = all_but(600)""")
    call = "%%gpu_map j in range(2) -o r --share X\nint(X[j])"
    cell = notebook.fail(call)
    assert cell.error == "TransferError" and "`X` (1.0 GiB)" in cell.message and setting in cell.message
    notebook.run("del filler; torch.cuda.synchronize(); torch.cuda.empty_cache(); filler = all_but(1700)")
    for _ in range(2):  # The second time, the worker's copy has taken most of that room.
        notebook.run(call)
        assert notebook.value("list(r)") == [1, 1]


def test_cpu_workers_get_cuda_data_on_the_host(notebook):
    notebook.run("import torch; X = torch.ones(1_000_000, device='cuda'); where = X.device")
    notebook.run(
        "with nbgpu.Pool(1, gpus=[]) as p: r = p.apply(lambda: (X.sum().item(), str(X.device), str(where)))"
    )
    assert notebook.value("r") == (1_000_000, "cpu", "cpu")


def test_compiled_code_from_the_notebook(notebook):
    pytest.importorskip("triton")
    notebook.run("""
import torch, triton, triton.language as tl
OFFSET = tl.constexpr(3)
@triton.jit
def twice(x):
    return 2 * x
@triton.jit
def kernel(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, twice(tl.load(source + at)) + OFFSET)
@torch.compile
def square(x):
    return x * x + 1
""")
    notebook.run("""%%gpu_map j in range(4) -o r
x = torch.full([16], float(j), device="cuda"); y = torch.empty_like(x)
kernel[(1,)](x, y, 16)
y[5].item(), square(x)[0].item()""")
    assert notebook.value("list(r)") == [(2 * j + 3, j * j + 1) for j in range(4)]


def test_cuda_random_numbers_repeat_with_any_number_of_workers(notebook):
    notebook.run("import torch; draw = lambda i: torch.rand(2, device='cuda').tolist()")
    notebook.run("torch.manual_seed(1); two = nbgpu.map(draw, range(6))")
    notebook.run("with nbgpu.Pool(1) as p:\n    torch.manual_seed(1); one = p.map(draw, range(6))")
    assert notebook.value("one == two, len({tuple(each) for each in one})") == (True, 6)


def test_a_checkpoint_holds_cuda_results(notebook):
    cell = "%%gpu_map j in range(3) -o r --checkpoint saved\ntorch.full([3_000_000], j, device='cuda')"
    notebook.run("import torch")
    notebook.run(cell)
    assert "reusing 3 of 3" in notebook.run(cell).text
    assert notebook.value("[(t.is_cuda, t[-1].item()) for t in r]") == [(True, 0), (True, 1), (True, 2)]
