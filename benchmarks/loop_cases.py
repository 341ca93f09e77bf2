"""The loops of the section `loops`: their models, data and items. Their bodies are in work.py.

Each function makes new random content. With `trial` it makes a short loop that uses the same libraries and
kernels, to warm a worker without showing it the data that is timed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn


class Loop(NamedTuple):
    body: Callable
    items: Sequence
    names: dict  # the notebook's globals
    share: tuple[str, ...] = ()
    tolerance: float = 0  # as a part of the largest magnitude in a value


def resnet(bench, trial):
    import torchvision

    batches, size = 3 if trial else bench.scaled(150, 4), bench.scaled(32, 2)
    side, device = bench.scaled(224, 32), bench.device
    images = torch.randn(batches * size, 3, side, side, dtype=torch.float16, device=device)
    # Each has its own contrast. Plain noise would give all the same logits, and the check would be blind.
    images *= torch.rand(len(images), 1, 1, 1, dtype=torch.float16, device=device)
    model = torchvision.models.resnet50().to(device).eval()
    names = {"model": model, "images": images.cpu(), "batch_size": size}
    return Loop(bench.cell.classify, range(0, len(images), size), names, tolerance=0.02)


def compiled(bench, trial):
    loop = resnet(bench, trial)
    loop.names["model"] = torch.compile(loop.names["model"], backend=bench.scaled("inductor", "eager"))
    return loop


def llama(bench, trial):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=bench.scaled(42_000, 100),
        hidden_size=bench.scaled(4096, 64),
        intermediate_size=bench.scaled(11_008, 128),
        num_hidden_layers=1 if trial else bench.scaled(32, 2),
        num_attention_heads=bench.scaled(32, 4),
    )
    with torch.device(bench.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompts = torch.randint(config.vocab_size, (3 if trial else bench.scaled(40, 4), bench.scaled(256, 16)))
    names = {"model": model, "prompts": prompts}
    return Loop(bench.cell.next_token_logits, range(len(prompts)), names, tolerance=0.05)


def large_model(bench, trial):
    width, depth = bench.scaled(16_384, 64), 2
    if not (trial or bench.small):
        depth = round(0.6 * torch.cuda.get_device_properties(0).total_memory / (2 * width**2))
    where = {"device": bench.device, "dtype": torch.bfloat16}
    blocks = [bench.cell.Block(width, **where) for _ in range(depth)]
    model = nn.Sequential(nn.Embedding(1_000, width, **where), *blocks).eval()
    batches = torch.randint(1_000, (3 if trial else bench.scaled(36, 4), bench.scaled(1_024, 8)))
    names = {"model": model, "batches": batches}
    return Loop(bench.cell.embed, range(len(batches)), names, ("model",), tolerance=0.05)


def row_sums(bench, trial):
    rows = 20 if trial else bench.scaled(1_000, 20)
    matrix = torch.rand(rows, bench.size // 4 // 1_000, device=bench.device)
    return Loop(bench.cell.sum_row, range(rows), {"matrix": matrix}, ("matrix",), tolerance=1e-5)


def strings(bench, trial):
    count = 3 if trial else bench.scaled(200, 5)
    size, edition = bench.scaled(5_000, 100), bench.fresh_start()
    texts = [f"text {i} of edition {edition}" for i in range(count * size)]
    return Loop(bench.cell.read_texts, range(0, len(texts), size), {"texts": texts, "batch_size": size})


def frame(bench, trial):
    import pandas

    loop = strings(bench, trial)
    loop.names["frame"] = pandas.DataFrame({"text": loop.names.pop("texts")})
    return loop._replace(body=bench.cell.read_frame)


def layers(bench, trial):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3 if trial else bench.scaled(450, 10)))).eval()
    for layer in model:
        nn.init.orthogonal_(layer.weight)  # Otherwise no trace of the input would reach the last layer.
    batches = torch.randn(3 if trial else bench.scaled(300, 5), 8, 16)
    return Loop(bench.cell.predict, range(len(batches)), {"model": model, "batches": batches}, tolerance=1e-3)
