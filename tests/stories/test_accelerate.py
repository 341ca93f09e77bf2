import pytest

DEFINE = """
import copy, torch, nbgpu
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 5).double(), torch.randn(64, 1).double())
start = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double()

def epoch(model, optimizer, loader, backward):
    for x, y in loader:
        optimizer.zero_grad()
        backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
"""

PREPARE = """%%gpu_all --distributed -o ranks
from accelerate import Accelerator
accelerator = Accelerator(cpu=nbgpu.device().type == "cpu")
sgd = torch.optim.SGD(start.parameters(), lr=0.1, momentum=0.9)
model, optimizer, loader = accelerator.prepare(start, sgd, DataLoader(data, batch_size=8))
accelerator.process_index, accelerator.num_processes, len(loader)
"""

ONE_PROCESS = """
plain = copy.deepcopy(start)
plain_sgd = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
for _ in range(2):
    epoch(plain, plain_sgd, DataLoader(data, batch_size=16), torch.Tensor.backward)
"""


@pytest.mark.slow
def test_accelerate_trains_over_several_cells_like_one_process(new_notebook):
    notebook = new_notebook()
    notebook.run("%gpu_pool -n 2")
    notebook.run(DEFINE)
    alone = "import accelerate\naccelerate.Accelerator(cpu=nbgpu.device().type == 'cpu').num_processes"
    notebook.run(f"%%gpu_all -o r\n{alone}")
    assert notebook.value("list(r)") == [1, 1]
    notebook.run(PREPARE)
    assert notebook.value("list(ranks)") == [(0, 2, 4), (1, 2, 4)]
    for _ in range(2):
        notebook.run("%%gpu_all --distributed\nepoch(model, optimizer, loader, accelerator.backward)")
    notebook.run("%%gpu_all --on 0 --to cpu -o trained\naccelerator.unwrap_model(model)")

    notebook.run(ONE_PROCESS)
    notebook.run("torch.testing.assert_close(trained[0].state_dict(), plain.state_dict())")
    assert not notebook.value("torch.allclose(trained[0][0].weight, start[0].weight)")

    # Items work alone, before and after the ranks, whose `accelerator` stays as it is.
    notebook.run("def world(): return Accelerator(cpu=nbgpu.device().type == 'cpu').num_processes")
    notebook.run("%%gpu_map i in range(4) -o r\nworld(), accelerator.num_processes")
    notebook.run("%%gpu_all -o ranks\nworld()")
    assert notebook.value("list(r), list(ranks)") == ([(1, 2)] * 4, [2, 2])
