"""The loops, as the cells of a notebook. All weights are random, so nothing is downloaded.

In the cells, `pick(full, small)` gives the size for an ordinary or a `--small` run, and `n` is the length.
"""

import textwrap
from typing import NamedTuple

WARM_UP_LENGTH = 2

_COMMON = """
import numpy as np
import torch
from torch import nn
from tqdm import tqdm
device = "cuda" if torch.cuda.is_available() else "cpu"
def pick(full, small):
    return {choice}
half = pick(torch.bfloat16, torch.float32)
"""


class Case(NamedTuple):
    """One row: a loop, and the same work as the body of a map."""

    title: str
    length: int  # the `n` for about 5 s on an H100
    imports: str  # and whatever else needs no GPU
    model: str
    inputs: str  # all that depends on `n`
    loop: str
    result: str  # an expression for what the loop has found, in the order of the map's values
    heading: str  # TARGET in EXPR
    body: str  # its last line is the item's value
    tolerance: float = 2e-3  # as a part of the largest magnitude

    def length_for(self, scale: float, *, small: bool) -> int:
        return max(WARM_UP_LENGTH, round((4 if small else self.length) * scale))

    def first_cell(self, *, small: bool) -> str:
        return _COMMON.format(choice="small" if small else "full") + self.imports

    def inputs_cell(self, length: int) -> str:
        return f"n = {length}\n{self.inputs}"

    @property
    def items(self) -> str:
        return self.heading.partition(" in ")[2]

    @property
    def function(self) -> str:
        """The cell that defines the body as `work(item)`."""
        *statements, value = self.body.strip().splitlines()
        lines = [f"{self.heading.partition(' in ')[0]} = item", *statements, f"return {value}"]
        return "def work(item):\n" + textwrap.indent("\n".join(lines), "    ")


_GENERATION = Case(
    title="`generate` with a 1B GPT-NeoX, four prompts at a time",
    length=28,
    imports="from transformers import AutoModelForCausalLM, GPTNeoXConfig, GPTNeoXForCausalLM",
    model="""
config = GPTNeoXConfig(
    vocab_size=pick(50304, 500),
    hidden_size=pick(2048, 32),
    intermediate_size=pick(8192, 64),
    num_hidden_layers=pick(16, 2),
    num_attention_heads=pick(8, 2),
)
torch.manual_seed(1)
with torch.device(device):
    model = AutoModelForCausalLM.from_config(config, dtype=half).eval()
settings = dict(max_new_tokens=20, min_new_tokens=20, do_sample=False, pad_token_id=1)
""",
    inputs="""
prompts = torch.from_numpy(np.random.default_rng(1).integers(5, config.vocab_size, (4 * n, 48)))
""",
    loop="""
completions = []
for batch in tqdm(prompts.split(4)):
    batch = batch.to(device)
    output = model.generate(batch, attention_mask=torch.ones_like(batch), **settings)
    completions.extend(output[:, batch.shape[1]:].tolist())
""",
    result="completions",
    heading="batch in prompts.split(4)",
    body="""
batch = batch.to(device)
output = model.generate(batch, attention_mask=torch.ones_like(batch), **settings)
output[:, batch.shape[1]:].tolist()
""",
    tolerance=0,
)

_PHOTO_INPUTS = """
dataset = PhotoDataset([(files[i % len(files)], i % 37) for i in range(24 * n)])
loader = DataLoader(dataset, batch_size=24, num_workers={})
"""

_PHOTOS = Case(
    title="ConvNeXt-T over a `DataLoader` that decodes JPEGs",
    length=54,
    imports="""
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from transformers import ConvNextConfig, ConvNextForImageClassification

rng = np.random.default_rng(2)
files = [f"photo_{i:03}.jpg" for i in range(41)]
for file in files:
    patches = Image.fromarray(rng.integers(0, 256, (30, 40, 3), dtype="uint8"))
    patches.resize(pick((640, 480), (80, 60)), Image.BICUBIC).save(file, quality=85)

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

class PhotoDataset(Dataset):
    def __init__(self, samples, side=pick(224, 32)):
        self.samples, self.side = samples, side

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        with Image.open(path) as photo:
            left = (photo.width - photo.height) // 2
            square = photo.convert("RGB").crop((left, 0, left + photo.height, photo.height))
        pixels = np.float32(square.resize((self.side, self.side), Image.BILINEAR)) / 255
        return torch.from_numpy(((pixels - MEAN) / STD).transpose(2, 0, 1).copy()), label
""",
    model="""
torch.manual_seed(2)
config = ConvNextConfig(num_labels=37, **pick({}, dict(hidden_sizes=[8, 8, 16, 64], depths=[1] * 4)))
with torch.device(device):
    model = ConvNextForImageClassification(config).eval()
""",
    inputs=_PHOTO_INPUTS.format(0),
    loop="""
probabilities, targets = [], []
for images, labels in tqdm(loader):
    with torch.no_grad():
        logits = model(pixel_values=images.to(device)).logits
    probabilities.append(logits.softmax(dim=-1).cpu())
    targets.extend(labels.tolist())
""",
    result="probabilities",
    heading="images, labels in loader",
    body="""
with torch.no_grad():
    logits = model(pixel_values=images.to(device)).logits
logits.softmax(dim=-1).cpu()
""",
)

_EMBEDDINGS = Case(
    title="A fast tokenizer and DistilBERT over batches of 32 texts",
    length=550,
    imports="""
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import DistilBertConfig, DistilBertModel, PreTrainedTokenizerFast

syllables = [a + b + c for a in "bdfgklmnprstvz" for b in "aeiou" for c in ["", "n", "r", "s"]]
stems = [a + b for a in syllables[:100] for b in syllables]
pieces = dict.fromkeys(["[PAD]", "[UNK]", *syllables, *stems, *("##" + each for each in syllables)])
backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=backend,
    pad_token="[PAD]",
    unk_token="[UNK]",
    model_input_names=["input_ids", "attention_mask"],
)
rng = np.random.default_rng(3)
words = np.array([stem + ending for stem in stems[::7] for ending in ["", "ta", "len"]])
sentences = [" ".join(rng.choice(words, rng.integers(6, 40))) for _ in range(pick(5003, 211))]
""",
    model="""
torch.manual_seed(3)
config = DistilBertConfig(**pick({}, dict(dim=32, hidden_dim=64, n_layers=1, n_heads=2)))
with torch.device(device):
    model = DistilBertModel(config).eval()

def mean_pool(hidden, mask):
    mask = mask.unsqueeze(-1)
    return (hidden * mask).sum(dim=1) / mask.sum(dim=1)
""",
    inputs="""
texts = [f"{sentences[i % len(sentences)]} {words[i % len(words)]}" for i in range(32 * n)]
""",
    loop="""
embeddings = []
for start in tqdm(range(0, len(texts), 32)):
    encoded = tokenizer(texts[start:start + 32], padding=True, return_tensors="pt").to(device)
    with torch.inference_mode():
        pooled = mean_pool(model(**encoded).last_hidden_state, encoded["attention_mask"])
    embeddings.append(pooled.cpu())
""",
    result="embeddings",
    heading="start in range(0, len(texts), 32)",
    body="""
encoded = tokenizer(texts[start:start + 32], padding=True, return_tensors="pt").to(device)
with torch.inference_mode():
    pooled = mean_pool(model(**encoded).last_hidden_state, encoded["attention_mask"])
pooled.cpu()
""",
)

_PATCHING = Case(
    title="Activation patching in a 125M GPT-Neo, by layer and position",
    length=42,
    imports="""
from functools import partial
from itertools import product
from transformers import GPTNeoConfig, GPTNeoForCausalLM
""",
    model="""
torch.manual_seed(4)
n_layers = pick(12, 2)
config = GPTNeoConfig(
    hidden_size=pick(768, 32),
    num_heads=pick(12, 2),
    num_layers=n_layers,
    attention_types=[[["global", "local"], n_layers // 2]],
)
with torch.device(device):
    model = GPTNeoForCausalLM(config).eval()

def remember(module, inputs, output, layer):
    clean_cache[layer] = output

def patch(module, inputs, output, layer, position):
    output[:, position] = clean_cache[layer][:, position]
    return output

@torch.no_grad()
def logit_difference(tokens):
    last = model(tokens).logits[:, -1]
    return (last[:, 1000] - last[:, 2000]).mean().item()
""",
    inputs="""
clean, corrupted = torch.from_numpy(np.random.default_rng(4).integers(0, 50257, (2, 4, n))).to(device)
clean_cache = {}
blocks = enumerate(model.transformer.h)
hooks = [block.mlp.register_forward_hook(partial(remember, layer=layer)) for layer, block in blocks]
logit_difference(clean)
while hooks:
    hooks.pop().remove()
baseline = logit_difference(corrupted)
""",
    loop="""
recovered = np.zeros((n_layers, n))
for layer in tqdm(range(n_layers)):
    for position in range(n):
        mlp = model.transformer.h[layer].mlp
        hook = mlp.register_forward_hook(partial(patch, layer=layer, position=position))
        recovered[layer, position] = logit_difference(corrupted) - baseline
        hook.remove()
""",
    result="recovered",
    heading="layer, position in product(range(n_layers), range(n))",
    body="""
mlp = model.transformer.h[layer].mlp
with mlp.register_forward_hook(partial(patch, layer=layer, position=position)):
    difference = logit_difference(corrupted)
difference - baseline
""",
)

_FOLDS = Case(
    title="Five folds of a small classifier",
    length=30,
    imports="""
import torch._dynamo  # as the first optimizer would
import torch.nn.functional as F
from sklearn.datasets import make_classification
from sklearn.model_selection import StratifiedKFold

features, classes = make_classification(pick(4000, 400), 40, n_informative=12, n_classes=3, random_state=5)
splitter = StratifiedKFold(n_splits=5, shuffle=True, random_state=5)
""",
    model="""
X = torch.tensor(features, dtype=torch.float32, device=device)
y = torch.tensor(classes, device=device)

def train(X, y, epochs):
    layers = nn.Linear(40, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 3)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(epochs):
        for rows in torch.randperm(len(X), device=device).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model(X[rows]), y[rows]).backward()
            optimizer.step()
    return model.eval()
""",
    inputs="epochs = n",
    loop="""
predictions, accuracies = np.zeros((len(X), 3)), []
for fold, (training, held_out) in enumerate(splitter.split(features, classes)):
    torch.manual_seed(fold)
    model = train(X[training], y[training], epochs)
    with torch.no_grad():
        scores = model(X[held_out]).softmax(dim=1).cpu().numpy()
    predictions[held_out] = scores
    accuracy = (scores.argmax(axis=1) == classes[held_out]).mean()
    accuracies.append(accuracy)
    print(f"fold {fold}: {accuracy:.3f}")
""",
    result="[predictions[rows] for _, rows in splitter.split(features, classes)]",
    heading="fold, (training, held_out) in enumerate(splitter.split(features, classes))",
    body="""
torch.manual_seed(fold)
model = train(X[training], y[training], epochs)
with torch.no_grad():
    scores = model(X[held_out]).softmax(dim=1).cpu().numpy()
scores
""",
)

_FULL_GPU = Case(
    title="ViT-L on 128 images at each level of noise, which fills the GPU",
    length=125,
    imports="from transformers import ViTConfig, ViTModel",
    model="""
torch.manual_seed(6)
config = ViTConfig(
    hidden_size=pick(1024, 32),
    intermediate_size=pick(4096, 64),
    num_hidden_layers=pick(24, 1),
    num_attention_heads=pick(16, 2),
    image_size=pick(224, 32),
)
with torch.device(device):
    model = ViTModel(config, add_pooling_layer=False).to(half).eval()
    images = torch.rand(pick(128, 4), 3, config.image_size, config.image_size, dtype=half)
    noise = torch.randn_like(images)

@torch.no_grad()
def describe(pixels):
    return model(pixel_values=pixels).last_hidden_state[:, 0].float()

reference = describe(images)
""",
    inputs="levels = np.linspace(0.01, 1, n).tolist()",
    loop="""
drift = {}
for level in tqdm(levels):
    noisy = describe(images + level * noise)
    drift[level] = (noisy - reference).norm(dim=1).mean().item()
""",
    result="list(drift.values())",
    heading="level in levels",
    body="""
noisy = describe(images + level * noise)
(noisy - reference).norm(dim=1).mean().item()
""",
)

CASES = {
    "generation": _GENERATION,
    "photos": _PHOTOS,
    "photos-2": _PHOTOS._replace(
        title="The same with `num_workers=2`", length=96, inputs=_PHOTO_INPUTS.format(2)
    ),
    "embeddings": _EMBEDDINGS,
    "patching": _PATCHING,
    "folds": _FOLDS,
    "full-gpu": _FULL_GPU,
}

CHECKPOINTED = "generation"  # Its longer inputs begin with the shorter ones.
