"""Real workers on made-up machines: Colab, a small container, GPUs that are exclusive or divided."""

import sys

import pytest

from tests.kernel import IMPORT_FAKE_NVML, Notebook
from tests.stories import inside
from tests.stories.loop import mapped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="fakes what Linux has")

JAX, TENSORFLOW = "XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH"
PREALLOCATION = f"os.environ.get({JAX!r}), os.environ.get({TENSORFLOW!r})"

# Has torch pass for one with NCCL, which keeps the value that it first reads of a variable.
FAKE_NCCL = """%%gpu_setup
import os, torch.distributed as dist
nccl = {}
def init(backend, usual=dist.init_process_group, **options):
    nccl["backend"] = backend
    nccl.setdefault("p2p", os.environ.get("NCCL_P2P_DISABLE"))
    usual("gloo", **options)
dist.init_process_group, dist.is_nccl_available = init, lambda: True"""
GROUP = "%%gpu_all --distributed -o r\ndist.barrier()\nnccl['backend'], nccl['p2p']"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    unset = dict.fromkeys(["CUDA_VISIBLE_DEVICES", JAX, TENSORFLOW, "HF_TOKEN", "NCCL_P2P_DISABLE"])
    kernel = Notebook(tmp_path_factory.mktemp("machines"), {**unset, "NBGPU_START": "spawn"})
    kernel.run(f"import nbgpu, os, sys\nat_start = dict(os.environ)\n{IMPORT_FAKE_NVML}")
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(kernel):
    kernel.run("%gpu_pool stop\nos.environ.clear()\nos.environ.update(at_start)\nfake_nvml.install(1)")
    return kernel


@pytest.fixture
def with_torch(notebook):
    """Workers are forks of a template, so that torch is imported once for each pool."""
    notebook.run("del os.environ['NBGPU_START']")


def shown(cell):
    return cell.traceback + cell.text


def test_jax_and_tensorflow_preallocate_only_if_the_user_says_so(notebook):
    assert (
        mapped(notebook, f"seen = {PREALLOCATION}\ndel os.environ[{JAX!r}]\nseen") == [("false", "true")] * 3
    )
    assert notebook.value(PREALLOCATION) == (None, None)
    notebook.run(f"os.environ[{JAX!r}] = 'true'")
    assert mapped(notebook, PREALLOCATION) == [("true", "true")] * 3
    notebook.run(f"del os.environ[{JAX!r}]")
    assert mapped(notebook, PREALLOCATION) == [("false", "true")] * 3
    notebook.run(f"%gpu_pool --env {TENSORFLOW}=false")
    notebook.run(f"%%gpu_setup\nin_setup = {PREALLOCATION}")
    assert mapped(notebook, f"in_setup, ({PREALLOCATION})") == [(("false", "false"),) * 2] * 3
    notebook.run("%gpu_pool --gpus none -n 1")
    assert mapped(notebook, PREALLOCATION) == [(None, None)] * 3


def test_on_colab_a_refused_download_tells_how_to_pass_the_secret(notebook):
    def hints_at(error):
        return "Colab's secrets" in shown(notebook.fail(f"%%gpu_map i in [0]\nraise {error}"))

    gated = "OSError('You are trying to access a gated repo.')"
    private = "OSError('no such model') from RuntimeError('401 Client Error. (Request ID: 1)')"
    unanswered = "Exception('Requesting secret K timed out. Secrets can only be fetched when running from')"
    assert not hints_at(gated)
    notebook.run("sys.modules['google.colab'] = type(sys)('google.colab')")
    assert list(map(hints_at, [gated, private, unanswered, "KeyError(401)"])) == [True, True, True, False]
    notebook.run("os.environ['HF_TOKEN'] = 'made-up'")
    assert list(map(hints_at, [gated, unanswered])) == [False, True]
    assert mapped(notebook, "os.environ['HF_TOKEN']") == ["made-up"] * 3
    notebook.run("del sys.modules['google.colab']")


def test_a_gpu_that_refuses_a_second_process_is_explained_on_both_sides(notebook):
    notebook.run("""
def refuse():
    raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
class OnGpu:
    def __reduce__(self):
        return refuse, ()""")
    for body in ("refuse()", "OnGpu()"):
        assert "exclusive-process mode" in shown(notebook.fail(f"%%gpu_map i in [0]\n{body}"))


def test_a_containers_limit_bounds_the_cache_and_the_input(notebook, tmp_path):
    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(f"{80 << 20}\n")
    notebook.run(f"""
{inside.cgroups_in(tmp_path)}
import numpy
a, b = numpy.full(16 << 20, 1, "u1"), numpy.full(16 << 20, 2, "u1")""")
    try:
        assert mapped(notebook, "int(a[-1] + b[-1])") == [3] * 3
        assert notebook.value(f"[size >> 20 for size in {inside.CACHED_SEGMENT_SIZES}]") == [16]
        assert "cannot fit in memory" in notebook.fail("nbgpu.map(abs, range(2 << 20))").message
    finally:
        notebook.run(inside.REAL_CGROUPS)


def test_a_changed_nccl_variable_reaches_the_next_group(notebook, with_torch):
    notebook.run("fake_nvml.install(2)")
    notebook.run(FAKE_NCCL)
    notebook.run("os.environ['NCCL_P2P_DISABLE'] = '0'")
    assert "restart" not in notebook.run(GROUP).text  # NCCL has read nothing yet.
    assert notebook.value("list(r)") == [("nccl", "0")] * 2

    notebook.run("os.environ['NCCL_P2P_DISABLE'] = '1'")
    assert "NCCL_P2P_DISABLE has changed, which acts only when workers start" in notebook.run(GROUP).text
    notebook.run("%gpu_pool restart")
    assert "has changed" not in notebook.run("%%gpu_all --distributed\npass").text

    notebook.run("os.environ['NCCL_P2P_DISABLE'] = '2'")
    assert "NCCL_P2P_DISABLE has changed, so the workers restart" in notebook.run(GROUP).text
    assert notebook.value("list(r)") == [("nccl", "2")] * 2


def test_mig_slices_use_gloo_which_reads_no_nccl_variable(notebook, with_torch):
    notebook.run("fake_nvml.install(2, mig={0: 1, 1: 1})")
    notebook.run(
        "os.environ['CUDA_VISIBLE_DEVICES'] = f'{fake_nvml.mig_uuid(0, 0)},{fake_nvml.mig_uuid(1, 0)}'"
    )
    notebook.run(FAKE_NCCL)
    notebook.run(GROUP)
    assert notebook.value("list(r)") == [("gloo", None)] * 2
    notebook.run("os.environ['NCCL_P2P_DISABLE'] = '1'")
    assert "has changed" not in notebook.run(GROUP).text


def test_a_torch_without_nccl_uses_gloo_on_gpus(notebook):
    notebook.run(FAKE_NCCL.replace("lambda: True", "lambda: False"))
    notebook.run(GROUP)
    assert notebook.value("list(r)") == [("gloo", None)]


def test_no_worker_stays_in_a_group_that_has_lost_a_rank(notebook, with_torch):
    def sizes():
        notebook.run(f"%%gpu_all -o r\n{size}")
        return notebook.value("list(r)")

    size = "dist.is_initialized() and dist.get_world_size(), os.environ.get('WORLD_SIZE')"
    alone, one_of_two = (False, None), (2, "2")
    notebook.run("%gpu_pool --gpus none -n 3")
    notebook.run("%%gpu_setup\nimport torch.distributed as dist")
    notebook.run("%%gpu_all --distributed\nkept = 7")
    notebook.run("%%gpu_all --distributed --on 0,1\ndist.barrier()")
    assert sizes() == [one_of_two, one_of_two, alone]
    notebook.fail("%%gpu_all --on 2\nos._exit(1)")
    assert sizes() == [one_of_two, one_of_two, alone]

    mapped(notebook, "j", "j in range(30)")  # which sets the group aside
    notebook.fail("%%gpu_all --on 0\nos._exit(1)")
    assert sizes() == [alone] * 3
    notebook.run("%%gpu_all --on 1 -o r\nkept, len(dist.distributed_c10d._world.pg_map)")
    assert notebook.value("list(r)") == [(7, 0)]
    assert "%%gpu_all --distributed makes one" in shown(notebook.fail("%%gpu_all\ndist.barrier()"))

    notebook.run("%%gpu_all --distributed\ndist.barrier()")
    assert mapped(notebook, size) == [alone] * 3
    assert sizes() == [(3, "3")] * 3
