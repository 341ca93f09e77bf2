"""What a pool takes of a cluster, and that it gives it back."""

from collections import Counter

import psutil
import pytest

from tests.kernel import is_running, wait_until

WHERE = """%%gpu_all -o where
nbgpu.worker().gpu, os.environ["NODE"], os.environ["CUDA_VISIBLE_DEVICES"]"""


def places(notebook):
    notebook.run(WHERE)
    return notebook.value("list(where)")


def test_by_default_each_free_gpu_gets_a_worker_until_the_pool_stops(bare_notebook, free):
    notebook = bare_notebook
    notebook.run("%gpu_pool --ray auto")
    where = places(notebook)
    assert [gpu for gpu, _, _ in where] == [0, 1, 2]
    assert sorted(node for _, node, _ in where) == ["head", "second", "second"]
    assert len({(node, mask) for _, node, mask in where if mask and "," not in mask}) == 3
    assert free("GPU") == 0
    status = notebook.value("[(w.gpu, w.node, w.pid) for w in nbgpu.default_pool().status()]")
    assert [row[:2] for row in status] == [(gpu, "127.0.0.1") for gpu in range(3)]
    workers = [psutil.Process(pid) for _, _, pid in status]

    notebook.run("%gpu_pool stop")
    assert free("GPU") == 3
    assert notebook.value("ray.is_initialized()") is False
    wait_until(lambda: not any(map(is_running, workers)))


def test_workers_share_a_gpu_and_other_options_take_over_what_the_pool_held(bare_notebook, cluster, free):
    notebook = bare_notebook
    notebook.run(f"%gpu_pool --ray {cluster.address} -n 4 --per-gpu 2")
    shares = Counter(places(notebook))
    assert sorted((gpu, count) for (gpu, _, _), count in shares.items()) == [(0, 2), (1, 2)]
    assert len({place[1:] for place in shares}) == 2
    assert free("GPU") == 1

    notebook.run("%%gpu_setup\nkept = 7")
    notebook.run("%gpu_pool --ray auto")
    notebook.run("%%gpu_all -o r\nkept")
    assert notebook.value("list(r)") == [7, 7, 7]


def test_cpu_workers_get_only_the_named_variables(bare_notebook, free):
    notebook = bare_notebook
    notebook.run("os.environ['SECRET'] = 'not sent'")
    notebook.run("%gpu_pool --ray auto --gpus none -n 2 --env TOKEN=hidden-{worker}")
    assert (free("CPU"), free("GPU")) == (14, 3)
    notebook.run("%%gpu_all -o r\n[os.getenv(name) for name in ('SECRET', 'TOKEN', 'CUDA_VISIBLE_DEVICES')]")
    assert notebook.value("list(r)") == [[None, "hidden-0", ""], [None, "hidden-1", ""]]
    status = notebook.value("repr(nbgpu.default_pool().status())")
    assert "TOKEN" in status and "hidden" not in status


def test_the_users_connection_is_used_and_left_open(bare_notebook, free):
    notebook = bare_notebook
    notebook.run("ray.init('auto')\nmine = ray.put('mine')")
    notebook.run("group = ray.util.placement_group([{'GPU': 2}])\nassert group.wait(60)")
    wait_until(lambda: free("GPU") == 1)
    error = notebook.fail("nbgpu.Pool(2, ray='auto')")
    assert "needs 2 GPUs, but the Ray cluster has 1 free of 3" in error.message

    notebook.run("%gpu_pool --ray auto")
    assert [place[:2] for place in places(notebook)] == [(0, "head")]
    notebook.run("%gpu_pool stop")
    assert notebook.value("ray.get(mine)") == "mine"
    assert free("GPU") == 1


def test_a_pool_outlives_the_users_shutdown_only_by_a_restart(bare_notebook):
    notebook = bare_notebook
    notebook.run("%gpu_pool --ray auto -n 1")
    notebook.run("ray.shutdown()")
    assert "the connection to Ray was closed" in notebook.fail("nbgpu.map(abs, [-1])").message
    assert notebook.value("ray.is_initialized()") is False
    notebook.run("%gpu_pool restart")
    assert notebook.value("list(nbgpu.map(abs, [-1]))") == [1]


def test_no_thread_waits_inside_ray_where_a_shutdown_would_strand_it_or_crash_the_notebook(bare_notebook):
    notebook = bare_notebook
    notebook.run("%gpu_pool --ray auto -n 1\nnbgpu.map(abs, [-1])")
    notebook.run("""import threading, traceback
def stacks():
    frames = sys._current_frames()
    own = [frames.get(each.ident) for each in threading.enumerate() if each.name == "nbgpu-ray"]
    return [[entry.name for entry in traceback.extract_stack(frame)] for frame in own if frame]""")
    wait_until(
        lambda: notebook.value("[stack[-1] in ('wait', '_tell_next') for stack in stacks()]") == [1, 1]
    )
    notebook.run("ray.shutdown()")
    wait_until(lambda: notebook.value("stacks()") == [])


@pytest.mark.usefixtures("bare_notebook")
def test_the_notebooks_death_frees_the_cluster(new_notebook, free, tmp_path):
    (tmp_path / "helper.py").write_text("")
    notebook = new_notebook()
    notebook.run("%gpu_pool --ray auto -n 1")
    notebook.run("%%gpu_all -o r\nimport os, helper\nos.getpid(), helper.__file__")
    ((pid, copy),) = notebook.value("list(r)")
    worker, copy = psutil.Process(pid), tmp_path / copy
    assert free("GPU") == 2 and copy.exists()
    notebook.process.kill()
    wait_until(lambda: free("GPU") == 3 and not is_running(worker) and not copy.exists())


def test_jax_and_tensorflow_do_not_preallocate_unless_the_pool_says_so(bare_notebook):
    bare_notebook.run("%gpu_pool --ray auto -n 1 --env TF_FORCE_GPU_ALLOW_GROWTH=false")
    bare_notebook.run("""%%gpu_map name in ["XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH"] -o r
os.environ[name]""")
    assert bare_notebook.value("list(r)") == ["false", "false"]
