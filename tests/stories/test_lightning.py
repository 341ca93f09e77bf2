"""Lightning's `Trainer` and `Fabric` with workers as their ranks."""

import pytest

from tests.kernel import Notebook, wait_until
from tests.stories.libraries import needs

pytestmark = [pytest.mark.slow, needs("lightning")]

DEFINE = """
import copy, os, time, nbgpu, torch
import lightning as L
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 5).double(), torch.randn(32, 1).double())
start = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double()

class Steps:
    def __init__(self):
        super().__init__()
        self.net, self.prepared = copy.deepcopy(start), 0
    def prepare_data(self):
        self.prepared += 1
    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])
    def test_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

class Lit(Steps, L.LightningModule):
    pass

def trainer_with(package=L, **options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    usual = {"accelerator": nbgpu.device().type, "max_epochs": 2}
    return package.Trainer(**dict.fromkeys(quiet, False) | usual | options)

def loader():
    "One batch holds all of a rank's rows, so their order does not count."
    return DataLoader(data, batch_size=32)

def one_process(steps):
    net = copy.deepcopy(start)
    sgd = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        sgd.zero_grad()
        nn.functional.mse_loss(net(data.tensors[0]), data.tensors[1]).backward()
        sgd.step()
    return net

def check(nets, steps):
    for net in nets:
        torch.testing.assert_close(net.cpu().state_dict(), one_process(steps).state_dict())
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, pool_options):
    """A kernel for this file alone, whose workers import Lightning once."""
    kernel = Notebook(tmp_path_factory.mktemp("lightning"))
    try:
        kernel.run(f"%gpu_pool {pool_options}")
        kernel.run(DEFINE)
        # A worker collects garbage after each %%gpu_all cell, which is slow among so many objects.
        kernel.run("%%gpu_setup\n__import__('lightning'), __import__('gc').freeze()")
        yield kernel
    finally:
        kernel.close()


def test_a_trainer_fits_tests_and_fits_again_like_one_process(notebook):
    notebook.run("""%%gpu_all --distributed -o ranks
model, trainer = Lit(), trainer_with(strategy="ddp")
trainer.fit(model, loader())
model.net, trainer.global_rank, len(trainer.train_dataloader.sampler)""")
    assert notebook.value("[rank[1:] for rank in ranks]") == [(0, 16), (1, 16)]
    notebook.run("check([rank[0] for rank in ranks], steps=2)")

    notebook.run("%%gpu_all --distributed -o losses\ntrainer.test(model, loader())[0]['loss']")
    loss = notebook.value("nn.functional.mse_loss(one_process(2)(data.tensors[0]), data.tensors[1]).item()")
    assert notebook.value("list(losses)") == pytest.approx([loss, loss])

    notebook.run("""%%gpu_all --distributed -o ranks
trainer.fit_loop.max_epochs = 3
trainer.fit(model, loader())
trainer_with(strategy="ddp").fit(model, loader())
model.net, os.environ["WORLD_SIZE"]""")
    notebook.run("check([rank[0] for rank in ranks], steps=5)")
    assert notebook.value("[rank[1] for rank in ranks]") == ["2", "2"]


@pytest.mark.parametrize(
    ("arguments", "prepared"),
    [
        ("strategy='ddp', devices=1, num_nodes=2", [1, 1]),
        ("strategy='ddp', devices=2", [1, 0]),
        ("devices=[0, 1]", [1, 0]),
        ("strategy='ddp_notebook', devices=-1", [1, 0]),
        ("strategy=L.pytorch.strategies.DDPStrategy(start_method='spawn')", [1, 0]),
    ],
)
def test_the_usual_ways_to_ask_for_two_devices(notebook, arguments, prepared):
    notebook.run(f"""%%gpu_all --distributed -o ranks
model, trainer = Lit(), trainer_with({arguments})
trainer.fit(model, loader())
model.net, trainer.world_size, model.prepared""")
    notebook.run("check([rank[0] for rank in ranks], steps=2)")
    assert notebook.value("[rank[1:] for rank in ranks]") == [(2, count) for count in prepared]


@pytest.mark.parametrize("arguments", ["devices=4", "strategy='ddp', devices=1", "num_nodes=3"])
def test_another_number_of_devices_is_refused(notebook, arguments):
    cell = notebook.fail(f"%%gpu_all --distributed\ntrainer_with({arguments})")
    assert "the group's size is 2" in cell.message and "Leave both out" in cell.message


def test_the_former_package_name(notebook):
    notebook.run("""%%gpu_all --distributed -o ranks
import pytorch_lightning as pl
class Former(Steps, pl.LightningModule):
    pass
model, trainer = Former(), trainer_with(pl, strategy="ddp", devices=2)
trainer.fit(model, loader())
model.net, trainer.world_size""")
    notebook.run("check([rank[0] for rank in ranks], steps=2)")
    assert notebook.value("[rank[1] for rank in ranks]") == [2, 2]


@pytest.mark.parametrize("package", ["lightning", "lightning_fabric"])
def test_fabric_trains_over_several_cells(notebook, package):
    notebook.run(f"""%%gpu_all --distributed -o shares
from {package} import Fabric
fabric = Fabric(accelerator=nbgpu.device().type, strategy="ddp", devices=2)
fabric.launch()
local = copy.deepcopy(start)
wrapped, optimizer = fabric.setup(local, torch.optim.SGD(local.parameters(), lr=0.1))
batches = fabric.setup_dataloaders(loader())
len(batches.sampler)""")
    assert notebook.value("list(shares)") == [16, 16]
    for _ in range(2):
        notebook.run("""%%gpu_all --distributed -o nets
for x, y in batches:
    optimizer.zero_grad()
    fabric.backward(nn.functional.mse_loss(wrapped(x), y))
    optimizer.step()
local""")
    notebook.run("check(nets, steps=2)")


def test_the_items_of_a_later_map_train_log_and_save_alone(notebook):
    fit = "trainer = trainer_with(strategy='ddp')\ntrainer.fit(Lit(), loader())"
    notebook.run(f"%%gpu_all --distributed\n{fit}")
    notebook.run("""%%gpu_map i in range(2) -o runs
open(f"began-{i}", "w").close()
while not os.path.exists(f"began-{1 - i}"):  # so that each worker has an item
    time.sleep(0.01)
own = Lit()
alone = trainer_with(default_root_dir=f"run{i}", logger=L.pytorch.loggers.CSVLogger(f"run{i}"))
alone.fit(own, loader())
alone.test(own, loader())
alone.save_checkpoint(f"run{i}/last.ckpt")
own.net""")
    notebook.run("check(runs, steps=2)")
    for run in ("run0", "run1"):
        assert {"metrics.csv", "last.ckpt"} <= {path.name for path in (notebook.folder / run).rglob("*")}

    cell = notebook.fail("%%gpu_map i in [0]\ntrainer.test(Lit(), loader())")
    assert "make a new one here" in cell.message
    cell = notebook.fail("%%gpu_map i in [0]\ntrainer_with(strategy='ddp')")
    assert "work under %%gpu_all --distributed" in cell.traceback + cell.text

    notebook.run("%%gpu_all -o ranks\nL.pytorch.utilities.rank_zero_only(lambda: 'speaks')()")
    assert notebook.value("list(ranks)") == ["speaks", None]


def test_one_rank_evaluates_alone(notebook):
    notebook.run("%%gpu_all --distributed\npass")
    notebook.run("%%gpu_all --on 0 -o sizes\ntrainer_with().world_size, trainer_with(devices=1).world_size")
    assert notebook.value("list(sizes)") == [(1, 1)]


def test_the_ranks_keep_their_trainer_after_the_stop_button(notebook):
    cell = notebook.start("""%%gpu_all --distributed
class Waiting(L.Callback):
    def on_train_start(self, trainer, model):
        if not os.path.exists(path := f"waiting-{trainer.global_rank}"):
            open(path, "w").close()
            while True:
                time.sleep(0.01)
model, trainer = Lit(), trainer_with(strategy="ddp", callbacks=[Waiting()])
trainer.fit(model, loader())""")
    wait_until(lambda: len(list(notebook.folder.glob("waiting-*"))) == 2)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    notebook.run("%%gpu_all --distributed -o nets\ntrainer.fit(model, loader())\nmodel.net")
    notebook.run("check(nets, steps=2)")


@pytest.mark.local
def test_the_ranks_of_spawn_train_as_under_torchrun(notebook):
    notebook.run("""
def main(rank):
    model, trainer = Lit(), trainer_with(strategy="ddp", accelerator="cpu", devices=2)
    trainer.fit(model, loader())
    return model.net, trainer.global_rank, trainer.world_size
ranks = nbgpu.spawn(main, nprocs=2)""")
    notebook.run("check([rank[0] for rank in ranks], steps=2)")
    assert notebook.value("[rank[1:] for rank in ranks]") == [(0, 2), (1, 2)]


@pytest.mark.gpu
@pytest.mark.local
def test_one_rank_trains_on_its_gpu_with_nccl(notebook):
    notebook.run("pool = nbgpu.Pool(1, gpus=[0])")
    notebook.run("""%%gpu_all --distributed -o ranks --pool pool
model, trainer = Lit(), trainer_with(strategy="ddp", accelerator="gpu")
trainer.fit(model, loader())
trainer.test(model, loader())
model.net, str(trainer.strategy.root_device), str(torch.distributed.get_backend())""")
    notebook.run("pool.terminate()")
    assert notebook.value("ranks[0][1:]") == ("cuda:0", "nccl")
    notebook.run("check([ranks[0][0]], steps=2)")
