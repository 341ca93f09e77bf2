"""The user's modules, patches and operators with data on a GPU."""

import pytest

from tests.stories.loop import check_like_the_loop, mapped

pytestmark = pytest.mark.gpu

TRAINING = """
import torch
net = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(net.parameters(), 0.5)
data = {"rows": torch.rand(8, 4, device="cuda")}
def train():
    optimizer.zero_grad()
    net(data["rows"]).sum().backward()
    optimizer.step()
    return net.weight.tolist()
"""


def test_each_item_trains_the_modules_network_from_the_notebooks_weights(notebook, write):
    write("on_gpu", TRAINING)
    notebook.run("import on_gpu\non_gpu.train()")
    assert mapped(notebook, "on_gpu.train()", "j in range(8)") == [notebook.value("on_gpu.train()")] * 8


def test_a_patch_and_an_operator_read_a_cuda_global(new_notebook):
    setup = """
        import torch
        shift = torch.ones(2, device="cuda")
        torch.nn.ReLU.forward = lambda self, x: x + shift
        @torch.library.custom_op("story::shifted", mutates_args=(), device_types="cuda")
        def shifted(x: torch.Tensor) -> torch.Tensor: return x - 3 * shift
    """
    body = "torch.ops.story.shifted(torch.nn.ReLU()(torch.full([2], j, device='cuda'))).tolist()"
    check_like_the_loop(new_notebook(), setup, body)
