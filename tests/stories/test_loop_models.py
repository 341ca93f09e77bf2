"""What the passes of a whole loop may do to the notebook's models, and what they may not."""

import pytest

from tests.stories.libraries import names_of, needs
from tests.stories.whole_loops import ends_as_plainly, falls_back, like_the_plain_loop, refusal, start

NET = """
net, out = make(9), []
states = [make(seed).state_dict() for seed in range(3)]
def loss_of(m): return m(X).square().mean()
def whole(m): return [listed(v) for v in m.state_dict().values()], [part.training for part in m.modules()]
"""
OPTIMIZER = f"{NET}\nopt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)"
SKLEARN = """
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
A = X.double().numpy(); y = A @ [1, 2, 3]; out = []
model, pipe = Ridge(), make_pipeline(StandardScaler(), Ridge())
zoo = {"ridge": Ridge(), "tree": DecisionTreeRegressor(random_state=0), "pipe": pipe}
"""

FINE = {
    "loaded and evaluated": (
        NET,
        "for state in states:\n  net.load_state_dict(state)\n  net.eval()\n  out.append(loss_of(net).item())",
        "listed(out), whole(net)",
    ),
    "loaded with the first weights last": (
        f"{NET}\nstates.append(copy.deepcopy(net.state_dict()))",
        "for i in range(4):\n  net.load_state_dict(states[i])",
        "whole(net)",
    ),
    "loaded and trained": (
        NET,
        "for lr in (0.1, 0.2):\n  net.load_state_dict(states[0])\n"
        "  opt = torch.optim.SGD(net.parameters(), lr)\n"
        "  net.train()\n  for _ in range(2):\n    opt.zero_grad(); loss_of(net).backward(); opt.step()\n"
        "  net.eval()\n  out.append(loss_of(net).item())",
        "listed(out), whole(net), listed(net[0].weight.grad)",
    ),
    "a part loaded": (
        f"{NET}\nnet.eval()",
        "for s in range(3):\n  net.load_state_dict({'2.bias': torch.ones(1) * s}, strict=False)\n"
        "  out.append(loss_of(net).item())",
        "listed(out), whole(net)",
    ),
    "the best weights copied at home": (
        f"{NET}\nbest = 9e9",
        "for state in states:\n  net.load_state_dict(state)\n  net.eval()\n  loss = loss_of(net).item()\n"
        "  if loss < best:\n    best, kept = loss, copy.deepcopy(net)",
        "whole(kept), whole(net)",
    ),
    "converted": (
        f"{NET}\nnet.eval()",
        "for row in X:\n  net = net.to(torch.float64)\n  out.append(net(row[None].double()).item())",
        "listed(out), whole(net), str(net[0].weight.dtype)",
    ),
    "gradients that are zeroed": (
        f"{NET}\nnet.eval()\ntotal = 0",
        "for row in X:\n  loss = net(row[None]).sum()\n  net.zero_grad()\n  loss.backward()\n"
        "  total = total + net[0].weight.grad",
        "listed(total), listed(net[0].weight.grad)",
    ),
    "gradients that are zeroed at the end": (
        f"{NET}\nnet.eval()\ntotal = 0",
        "for row in X:\n  net(row[None]).sum().backward()\n  total = total + net[0].weight.grad\n"
        "  net.zero_grad()",
        "listed(total), net[0].weight.grad",
    ),
    "a hook that is removed": (
        f"{NET}\nnet.eval()",
        "for k in range(3):\n  hook = net[0].register_forward_hook(lambda m, i, o: o * k)\n"
        "  out.append(loss_of(net).item())\n  hook.remove()",
        "listed(out), len(net[0]._forward_hooks)",
    ),
    "a layer's setting": (
        "net, out = nn.Sequential(nn.LeakyReLU()), []",
        "for slope in (0.1, 0.5):\n  net[0].negative_slope = slope\n  out.append(net(X).sum().item())",
        "listed(out), net[0].negative_slope",
    ),
    "a recurrent layer": (
        "torch.manual_seed(0)\nnet, out = nn.LSTM(3, 2), []",
        "for row in X:\n  net.to('cpu').eval()\n  out.append(net(row[None])[0].sum().item())",
        "listed(out)",
    ),
    "one estimator fitted again": (
        SKLEARN,
        "for alpha in (0.1, 1, 10):\n  model.set_params(alpha=alpha).fit(A, y)\n"
        "  out.append(model.score(A, y))",
        "listed(out), model.alpha, listed(model.coef_)",
    ),
    "a pipeline fitted again": (
        SKLEARN,
        "for n in (4, 6, 8):\n  pipe.set_params(ridge__alpha=n)\n  pipe.fit(A[:n], y[:n])\n"
        "  out.append(pipe.score(A, y))",
        "listed(out), listed(pipe.predict(A)), pipe[1].alpha",
    ),
    "one scaler in each pass's own pipeline": (
        f"{SKLEARN}\nscaler = StandardScaler()",
        "for n in (4, 8):\n  out.append(make_pipeline(scaler, Ridge()).fit(A[:n], y[:n]).score(A, y))",
        "listed(out), listed(scaler.mean_)",
    ),
    "estimators as items": (
        SKLEARN,
        "for name, each in zoo.items():\n  each.fit(A, y)\n  out.append(each)",
        "[listed(m.predict(A)) for m in zoo.values()], out == list(zoo.values()), zoo['pipe'] is pipe",
    ),
    "estimators by name": (
        SKLEARN,
        "for name in zoo:\n  zoo[name].fit(A, y)",
        "[listed(m.predict(A)) for m in zoo.values()], zoo['pipe'] is pipe",
    ),
}
# The last is what the line under the cell names. Where it is empty, trying the workers again is enough.
CHAINED = {
    "epochs": (
        OPTIMIZER,
        "for epoch in range(3):\n  opt.zero_grad()\n  loss_of(net).backward()\n  opt.step()",
        "`opt`",
    ),
    "accumulated gradients": (
        f"{NET}\nnet.eval()",
        "for row in X:\n  net(row[None]).sum().backward()",
        ".grad`",
    ),
    "gradients read before they are zeroed": (
        f"{NET}\nnet.eval()",
        "for row in X:\n  loss_of(net).backward()\n  out.append(net[0].weight.grad.sum().item())\n"
        "  net.zero_grad()\n  loss_of(net).backward()",
        ".grad`",
    ),
    "gradients that only some passes zero first": (
        f"{NET}\nnet.eval()",
        "for i in range(2):\n  if i == 0: net.zero_grad()\n  loss_of(net).backward()\n"
        "  out.append(net[0].weight.grad.sum().item())\n  if i == 1: net.zero_grad()",
        "`net",
    ),
    "running statistics": (NET, "for i in range(3):\n  out.append(loss_of(net).item())", "running_"),
    "an optimizer's momentum": (
        OPTIMIZER,
        "for state in states:\n  net.load_state_dict(state)\n  opt.zero_grad()\n"
        "  loss_of(net).backward()\n  opt.step()",
        "`opt.state",
    ),
    "loaded by some passes": (
        f"{NET}\nnet.eval()",
        "for i in range(6):\n  if i % 2: net.load_state_dict(states[i // 2])\n"
        "  out.append(loss_of(net).item())",
        "uses `net` as an earlier one has left it",
    ),
    "used before it is loaded": (
        f"{NET}\nnet.eval()",
        "for state in states:\n  out.append(net[0].weight.sum().item())\n  net.load_state_dict(state)",
        "`net",
    ),
    "used before its mode is set": (
        "net, out = nn.Dropout(1.0), []",
        "for i in range(3):\n  out.append(net(X).sum().item())\n  net.eval()",
        "",
    ),
    "converted there and back": (
        f"{NET}\nnet.eval()",
        "for dtype in (torch.bfloat16, torch.float32):\n  net.to(dtype)\n"
        "  out.append(net(X.to(dtype)).sum().item())",
        "",
    ),
    "trained after a move": (
        f"{NET}\nnet.eval()\ndef nudge(): net[0].bias.data += 1",
        "for i in range(3):\n  net.double()\n  nudge()",
        "`net",
    ),
    "a hook that stays": (NET, "for i in range(3):\n  net.register_forward_hook(print)", "_forward_hooks"),
    "steps by hand": (
        f"{NET}\nnet.eval()",
        "for row in X:\n  x = f(row)\n  net[2].bias.data -= net(x[None])[0].detach()",
        "`net`",
    ),
    "a token fed back": (
        "net, ids = nn.Embedding.from_pretrained(X[:5]), torch.tensor([1])",
        "for _ in range(4):\n  token = net(ids)[-1].argmax()\n  ids = torch.cat([ids, token[None]])",
        "`ids`",
    ),
    "a warm start": (
        f"{SKLEARN}\nwood = RandomForestRegressor(warm_start=True, random_state=0)",
        "for n in range(2, 8):\n  wood.set_params(n_estimators=n).fit(A, y)\n  out.append(wood.predict(A))",
        "`wood",
    ),
    "scored before it is fitted": (
        f"{SKLEARN}\nmodel.fit(A, y)",
        "for n in (4, 5, 6, 7):\n  out.append(model.score(A, y))\n  model.fit(A[:n], y[:n])",
        "`model",
    ),
    "another parameter in each pass": (
        SKLEARN,
        "for given in ({'alpha': 9}, {'fit_intercept': False}):\n  model.set_params(**given).fit(A, y)\n"
        "out = model.coef_",
        "",
    ),
}


@pytest.mark.parametrize("name", names_of(FINE))
def test_what_a_pass_overwrites_comes_home(notebook, name):
    like_the_plain_loop(notebook, *FINE[name])


@pytest.mark.parametrize("name", names_of(CHAINED))
def test_a_model_that_carries_state_between_passes_ends_as_in_the_plain_loop(notebook, name):
    before, loop, words = CHAINED[name]
    assert words in ends_as_plainly(notebook, before, loop).stdout


@pytest.mark.libraries
def test_an_epoch_loop_runs_plainly_under_one_line_or_changes_nothing(notebook):
    loop = CHAINED["epochs"][1].replace("loss_of(net)", "(loss_of(net) * torch.rand(()))")
    line = falls_back(notebook, OPTIMIZER, loop, "torch.rand(()).item()")
    assert "`opt` trains a model" in line and "(line 5: opt.step())" in line
    refusal(notebook, f"{OPTIMIZER}\nbefore = whole(net)", loop)
    assert notebook.value("whole(net) == before")
    loop = (
        "for steps in (1, 1, 2):\n  for _ in range(steps):\n    loss_of(net).backward(); opt.step()\n"
        "  out.append(net)"
    )
    notebook.run(f"%%gpu_map --copy net,opt\n{loop}")
    assert notebook.value("whole(net) == before")
    assert notebook.value("whole(out[0]) == whole(out[1]) != whole(out[2])")


@pytest.mark.libraries
def test_an_epoch_that_an_object_hides_ends_in_the_worker_at_its_first_step(notebook):
    before = f"""{OPTIMIZER}
class Trainer:
    def __init__(self, net, opt): self.net, self.opt = net, opt
    def epoch(self): loss_of(self.net).backward(); self.opt.step(); here()
trainer = Trainer(net, opt)"""
    assert "`trainer.opt` trains" in falls_back(notebook, before, "for epoch in range(3):\n  trainer.epoch()")
    assert notebook.value("passes_at_home(), len(os.listdir('places'))") == (3, 3)


@pytest.mark.libraries
def test_a_function_that_could_train_and_only_evaluates_runs_in_the_workers(notebook):
    before = f"{OPTIMIZER}\nnet.eval()\n"
    before += "def run(k, train):\n  if train: opt.step()\n  return loss_of(net).item() * k"
    like_the_plain_loop(
        notebook, before, "for k in range(3):\n  out.append(run(k, False))", "out", "--strict"
    )


def test_the_advice_for_a_model_in_training_mode_lets_it_run_in_the_workers(notebook):
    before, loop, _ = CHAINED["running statistics"]
    assert "call its `eval()` before the loop" in falls_back(notebook, before, loop)
    like_the_plain_loop(notebook, f"{before}\nnet.eval()", loop, "out", "--strict")


def test_a_model_whose_mode_each_pass_sets_is_opened_once_in_each_worker(notebook):
    before = """
class Counted(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state)
        with open("opened", "a") as file: file.write("x")
net = Counted(3, 1)
"""
    start(notebook, before)
    notebook.run("%%gpu_map\nfor row in X:\n  net.eval()\n  net(row)")
    assert len((notebook.folder / "opened").read_text()) <= 2 and notebook.value("net.training") is False


@pytest.mark.parametrize(
    "change",
    [
        "net.train()",
        "net.load_state_dict(states[1])",
        "net.double().float()",
        "net.zero_grad(); loss_of(net).backward()",
    ],
)
def test_a_change_after_many_passes_that_only_run_the_model_reaches_the_next(notebook, change):
    before = f"{NET}\nnet.eval()\ndef run(j):\n  if j == 9: {change}\n  return loss_of(net).item()"
    ends_as_plainly(notebook, before, "for j in range(14):\n  out.append(run(j))")


def test_a_loop_leaves_torch_in_the_workers_as_it_was(notebook):
    like_the_plain_loop(notebook, f"{NET}\nnet.eval()", "for row in X:\n  net(row[None])", "out")
    notebook.run("%%gpu_map j in range(4) -o r\nhasattr(nn.Module.zero_grad, '__wrapped__')")
    assert not notebook.value("any(r)")


@pytest.mark.slow
@needs("jax")
def test_the_first_call_of_a_jitted_function_is_no_change(new_notebook):
    before = "import jax, nbgpu\ndouble, out = jax.jit(lambda v: v * 2), []"
    like_the_plain_loop(new_notebook(), before, "for i in range(6): out.append(float(double(i)))", "out")


OFFLOADED = """
from accelerate import cpu_offload, dispatch_model
tied = make().eval(); tied.append(nn.Linear(1, 4)).append(nn.Linear(4, 1)); tied[4].weight = tied[2].weight
whole, out = cpu_offload(make().eval(), execution_device="cpu"), []
part = dispatch_model(tied, dict(zip("01234", ["cpu", "disk", "disk", "cpu", "disk"])), offload_dir="off")
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--share whole,part"])
@needs("accelerate")
def test_a_model_whose_weights_accelerate_offloads_is_only_read(notebook, options):
    loop = "for i in range(6):\n    with torch.no_grad(): out.append(listed(whole(X + i) + part(X + i)))"
    like_the_plain_loop(notebook, OFFLOADED, loop, "out", options)
