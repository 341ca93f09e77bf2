"""A pool of one gets a node's first GPU, which is a real one on a machine that has any."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("bare_notebook")]


def test_cuda_data_goes_out_and_comes_back(new_notebook):
    notebook = new_notebook()
    notebook.run("%gpu_pool --ray auto -n 1")
    notebook.run("import torch\nX = torch.ones(1 << 20, device='cuda')")
    notebook.run("%%gpu_map j in [2, 3] -o r\nassert X.is_cuda\nX * j")
    assert notebook.value("[(t.is_cuda, t.mean().item()) for t in r]") == [(True, 2), (True, 3)]
    assert notebook.value("nbgpu.default_pool().status()[0].gpu_name == torch.cuda.get_device_name()")


def test_a_notebook_without_a_gpu_gets_cuda_results_on_the_host(new_notebook):
    notebook = new_notebook(CUDA_VISIBLE_DEVICES="")
    notebook.run("%gpu_pool --ray auto -n 1")
    notebook.run("import torch\nX = torch.ones(1 << 20)")
    notebook.run("%%gpu_map j in [2, 3] -o r\nX.cuda() * j")
    assert notebook.value("[(t.is_cuda, t.mean().item()) for t in r]") == [(False, 2), (False, 3)]
