"""The notebook's cell: it is executed in `__main__`, so that these travel as a user's functions do."""

import os
import time

import numpy as np
import psutil
import torch

DEVICE = os.environ["BENCHMARK_DEVICE"]
X = None  # the large global of the row that is being measured


def first_result(i):
    return os.getpid(), int(torch.arange(4, device=DEVICE).sum()) + i


def warm_up(_):
    torch.full((4,), 1.0, device=DEVICE).cpu()
    int(torch.arange(1 << 20, device=DEVICE).sum())
    time.sleep(0.05)  # so that the next item goes to another worker
    return os.getpid(), torch.get_num_threads()


def square(i):
    return i * i


def square_by_numpy(i):
    return int(np.square(i))


def total(data, i):
    return int(data.sum()) + i


def total_of_global(i):
    # Calling `total` would put X in a reference cycle, and joblib would wait a second for its release.
    return int(X.sum()) + i


def element(data, i):
    return int(data[i])


def element_of_global(i):
    return int(X[i])


def make(item):
    start, count = item
    return torch.arange(start, start + count, device=DEVICE)


def make_on_host(item):
    return make(item).cpu()


def train(item):
    seed, steps = item
    torch.manual_seed(seed)
    inputs = torch.randn(256, 64, device=DEVICE)
    targets = torch.randn(256, 1, device=DEVICE) * (seed + 1)
    layers = torch.nn.Linear(64, 128, device=DEVICE), torch.nn.Tanh(), torch.nn.Linear(128, 1, device=DEVICE)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    return os.getpid(), loss.item()


def small_network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 512), torch.nn.Tanh(), torch.nn.Linear(512, 64)
    return torch.nn.Sequential(*layers).to(DEVICE)


def append_line(path, number):
    with open(path, "a") as file:
        print(number, file=file)


def mean_pixels(folder, numbers):
    from PIL import Image

    return torch.tensor([np.asarray(Image.open(f"{folder}/{each}.jpg")).mean() for each in numbers])


class Recurrence:
    """Each output depends on the calls before it, which the text of a loop around it does not show."""

    def __init__(self):
        self.net, self.state = small_network(), torch.zeros(64, device=DEVICE)

    @torch.no_grad()
    def respond(self, batch):
        time.sleep(0.02)  # in here, or the workers could share that part of a pass
        output = self.net(batch + self.state)
        self.state = output.mean(0)
        return output


def objective(trial, steps):
    """Ten epochs of a small regression, with a chance to be pruned after each."""
    import optuna

    import nbgpu

    rate, width = trial.suggest_float("rate", 1e-4, 1e-1, log=True), trial.suggest_int("width", 16, 256)
    torch.manual_seed(0)
    inputs = torch.randn(2, 512, 64, device=DEVICE)
    targets = (inputs[..., :1] + inputs[..., 1:2]).sin()
    layers = torch.nn.Linear(64, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    for epoch in range(10):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs[0]), targets[0])
            loss.backward()
            optimizer.step()
            nbgpu.log(loss=loss)
        error = torch.nn.functional.mse_loss(model(inputs[1]), targets[1]).item()
        trial.report(error, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return error


def seconds_to_log(item):
    import nbgpu

    kind, calls = item
    loss = 0.5 if kind == "float" else torch.ones((), device=DEVICE, requires_grad=True) / 2
    start = time.perf_counter()
    for _ in range(calls):
        nbgpu.log(loss=loss)
    return (time.perf_counter() - start) / calls


def pause(seconds):
    time.sleep(seconds)
    return seconds


def memory_after_reading(i):
    value = total(X, i)
    time.sleep(0.1)
    own = psutil.Process().memory_info()
    return os.getpid(), value, own.rss - own.shared, psutil.virtual_memory().shared


def read_then_overwrite(i):
    seen = int(X.min()), int(X.max())
    X.fill_(i + 2)
    return seen


def large_result(item):
    i, count = item
    return np.full(count, i, np.int64)


# The section `loops`. loop_cases.py makes these globals.
model = images = prompts = batches = matrix = texts = frame = batch_size = None


def classify(start):
    with torch.no_grad():
        return model(images[start : start + batch_size].to(DEVICE).float()).cpu()


def next_token_logits(i):
    with torch.no_grad():
        return model(prompts[i : i + 1].to(DEVICE)).logits[0, -1].float().cpu()


class Block(torch.nn.Module):
    def __init__(self, width, **where):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width, **where)
        self.linear = torch.nn.Linear(width, width, **where)

    def forward(self, x):
        return x + torch.tanh(self.linear(self.norm(x)))


def embed(i):
    with torch.no_grad():
        return model(batches[i].to(DEVICE)).float().mean(dim=0).cpu()


def sum_row(i):
    return matrix[i].sum().item()


def read_texts(start):
    batch = texts[start : start + batch_size]
    time.sleep(0.02)  # stands for a model's work on them
    return len(batch), batch[0], batch[-1]


def read_frame(start):
    batch = frame["text"].iloc[start : start + batch_size].tolist()
    time.sleep(0.02)
    return len(batch), batch[0], batch[-1]


def predict(i):
    with torch.no_grad():
        return model(batches[i])
