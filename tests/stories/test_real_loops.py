"""Loops as people write them, with real libraries and small random models, on the CPU and on a GPU."""

import string

import pytest

from tests.stories.libraries import needs
from tests.stories.whole_loops import ends_as_plainly, falls_back, like_the_plain_loop, refusal, start

LETTERS = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
TRANSFORMERS = f"""
import pandas as pd, transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
os.makedirs("bert", exist_ok=True)
with open("bert/vocab.txt", "w") as file: file.write({chr(10).join(WORDS)!r})
config = transformers.BertConfig(
    vocab_size={len(WORDS)}, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
)
transformers.BertForSequenceClassification(config).save_pretrained("bert")
tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
texts = ["a cat", "the dog barks", "birds", "we sing all day", "no", "rain again"]
"""
GPT = f"""{TRANSFORMERS}
config = transformers.GPT2Config(
    vocab_size={len(WORDS)}, n_embd=16, n_layer=1, n_head=2, initializer_range=1.0
)
model = transformers.GPT2LMHeadModel(config).to(device).eval()
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_device(request):
    return f"device = torch.device({request.param!r})\n"


@pytest.mark.libraries
def test_a_k_fold_with_out_of_fold_predictions(notebook, on_device):
    before = "from sklearn.model_selection import KFold\ny = X.sum(1, keepdim=True)"
    loop = """
oof, scores, best, total = torch.zeros(len(X), 1, device=device), [], 9e9, torch.zeros((), device=device)
for fold, (a, b) in enumerate(KFold(4).split(X)):
    model = make(fold).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(3):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(X[a].to(device)).tanh(), y[a].to(device))
        loss.backward()
        optimizer.step()
        total += loss.detach()
    model.eval()
    with torch.no_grad():
        oof[b] = model(X[b].to(device))
    scores.append(nn.functional.l1_loss(oof[b].cpu(), y[b]).item())
    if scores[-1] < best:
        best, winner = scores[-1], model
"""
    check = (
        "listed(oof), scores, total.item(), listed(winner[2].weight), winner[2].weight.device.type, "
        "loss.is_cuda"
    )
    like_the_plain_loop(notebook, on_device + before, loop, check)


def test_tensors_in_bookkeeping_land_where_the_plain_loop_had_them(notebook, on_device):
    before = (
        "net, data = make().to(device).eval(), X.to(device)\n"
        "states = [make(s).state_dict() for s in range(3)]"
    )
    loop = """
out, total, pairs = torch.zeros(3, 8, 1, device=device), 0, []
for i, state in enumerate(states):
    net.load_state_dict(state)
    logits = net(data)
    loss = logits.square().mean()
    total += loss
    out[i] = logits
    pairs.append((loss, loss.cpu()))
    logits += 1
"""
    check = (
        "listed(out), total.item(), total.is_cuda, [[t.is_cuda for t in p] for p in pairs], "
        "listed(net[0].weight)"
    )
    like_the_plain_loop(notebook, on_device + before, loop, check)


def test_a_model_that_each_pass_moves_to_the_device(notebook, on_device):
    loop = "for row in X:\n    net.to(device).eval()\n    out.append(net(row[None].to(device)).item())"
    like_the_plain_loop(notebook, f"{on_device}net, out = make(), []", loop, "out, net[0].weight.device.type")


@pytest.mark.libraries
def test_an_epoch_loop_runs_in_the_notebook(notebook, on_device):
    before = f"{on_device}net = make().to(device).eval()\nopt = torch.optim.SGD(net.parameters(), 0.1)"
    loop = (
        "for epoch in range(3):\n    net(X.to(device)).sum().backward()\n    opt.step()\n    opt.zero_grad()"
    )
    assert "`opt` trains a model" in falls_back(notebook, before, loop)


@pytest.mark.slow
def test_a_tokenizer_and_generate_over_prompts_into_an_open_file(notebook, on_device):
    loop = """
with open("answers.jsonl", "w") as file:
    for prompt in texts:
        inputs = tokenizer(prompt, return_tensors="pt", truncation=True, max_length=9).to(device)
        ids = model.generate(inputs.input_ids, max_new_tokens=4, do_sample=False, pad_token_id=0)
        file.write(json.dumps({"prompt": prompt, "answer": tokenizer.decode(ids[0])}) + "\\n")
"""
    like_the_plain_loop(notebook, on_device + GPT, loop, "open('answers.jsonl').read(), ids.device.type")


@pytest.mark.slow
def test_a_loop_that_feeds_a_token_back_is_refused(notebook):
    loop = """ids = torch.tensor([[2, 7]])
for step in range(4):
    with torch.no_grad():
        logits = model(ids).logits
    ids = torch.cat([ids, logits[:, -1].argmax(-1, keepdim=True)], dim=1)
"""
    message = refusal(notebook, f"device = 'cpu'\n{GPT}", loop)
    assert "each pass changes `ids`" in message and "line 5: logits = model(ids).logits" in message


@pytest.mark.slow
@needs("sentence_transformers")
def test_a_sentence_transformers_encoding(notebook, on_device):
    before = f"{TRANSFORMERS}\nfrom sentence_transformers import SentenceTransformer\n"
    before += "torch.manual_seed(0)\nencoder = SentenceTransformer('bert', device=str(device))"
    loop = (
        "vectors = []\nfor at in range(0, len(texts), 2):\n"
        "    vectors.extend(encoder.encode(texts[at : at + 2]))"
    )
    like_the_plain_loop(notebook, on_device + before, loop, "listed(vectors), encoder.training")


@pytest.mark.slow
def test_a_pipeline_over_rows(notebook, on_device):
    before = (
        f"{TRANSFORMERS}\nclassify = transformers.pipeline('text-classification', 'bert', device=device)\n"
    )
    before += "df = pd.DataFrame({'text': texts})"
    loop = """
for at, row in df.iterrows():
    result = classify(row["text"], truncation=True)[0]
    df.loc[at, "label"] = result["label"]
    df.loc[at, "score"] = result["score"]
"""
    like_the_plain_loop(notebook, on_device + before, loop, "df.to_dict()")


@pytest.mark.slow
@needs("tensorboard")
def test_a_sweep_that_draws_on_shared_axes_and_writes_to_a_summary_writer(notebook, on_device):
    before = """
import matplotlib.pyplot as plt, shutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
shutil.rmtree("board", ignore_errors=True)
def logged():
    events = EventAccumulator("board").Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
"""
    loop = """
writer, (figure, ax) = SummaryWriter("board"), plt.subplots()
for lr in (0.01, 0.1):
    net, losses = make().to(device), []
    optimizer = torch.optim.SGD(net.parameters(), lr)
    for step in range(3):
        optimizer.zero_grad()
        loss = net(X.to(device)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        writer.add_scalar(f"loss/{lr}", loss, step)
    ax.plot(losses, label=f"lr={lr}")
writer.close()
"""
    check = "logged(), [(line.get_label(), listed(line.get_ydata())) for line in ax.lines]"
    like_the_plain_loop(notebook, on_device + before, loop, check)


@pytest.mark.libraries
def test_a_figure_that_a_pass_makes_is_shown_once(notebook):
    start(notebook, "import matplotlib.pyplot as plt")
    cell = notebook.run(
        "%%gpu_map\nfor i in range(2):\n    figure, ax = plt.subplots(figsize=(1, 1))\n    ax.plot([0, i])"
    )
    assert sum("image/png" in each for each in cell.displays) == 2
    assert notebook.value("listed(ax.lines[0].get_ydata()), ax.figure is figure") == ([0, 1], True)


def test_images_as_items_are_changed_in_place_or_left_alone(notebook):
    before = "from PIL import Image\nimages, out = [Image.new('L', (2, 2), i) for i in range(3)], []"
    loop = (
        "for image in images:\n    out.append(np.array(image).sum().item())\n"
        "    if f(image.getpixel((0, 0))) == 2: image.putpixel((0, 0), 9)"
    )
    like_the_plain_loop(notebook, before, loop, "out, [listed(np.array(each)) for each in images]")


ON_THE_DEVICE = {
    "bookkeeping that draws what the pass has seeded": (
        "def noise(n): return torch.rand(n, device=device)\nout = []",
        "for s in range(3):\n  torch.manual_seed(s)\n  y = noise(1)\n  out.append(noise(len(out) + 1))\n"
        "after = noise(1)",
    ),
    "a seed that only the bookkeeping draws from": (
        "out = []",
        "for s in range(3):\n  torch.manual_seed(s)\n  out.append(torch.rand(len(out) + 1, device=device))",
    ),
    "a generator that each pass seeds": (
        "g, out = torch.Generator(device), []\ndef noise(): return torch.rand(2, generator=g, device=device)",
        "for s in range(3):\n  g.manual_seed(s)\n  out.append(noise())\nafter = noise()",
    ),
    "views that are kept": (
        "A, out = X.to(device), []\ndef row(i): return A[i, 1:]",
        "for i in range(4):\n  out.append(row(i))\nout[1][:] = 7",
    ),
    "a view of the weights": (
        "net, out = make().to(device).eval(), []\nW = net[0].weight.data",
        "for j in range(3):\n  W[:, j] = 0\n  out.append(net(X.to(device)).sum())",
    ),
    "a step that changes what the work reads": (
        "A, total, out = torch.ones(2**20, device=device), 0, []\ndef put(a, v): a[0] += v",
        "for i in range(5):\n  total += i\n  put(A, total)\n  out.append(f(A[0]))",
    ),
    "a hook that fills a dict": (
        "net, out, acts = make().to(device).eval(), [], {}\n"
        "net[0].register_forward_hook(lambda m, i, o: acts.update(first=o))",
        "for row in X.to(device):\n  net(row[None])\n"
        "  out.append((acts['first'].sum(), acts['first'].is_cuda))",
    ),
}


@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_what_passes_share_with_the_notebook_ends_as_in_the_plain_loop(notebook, on_device, name):
    before, loop = ON_THE_DEVICE[name]
    ends_as_plainly(notebook, on_device + before, loop)


@pytest.mark.gpu
def test_work_that_does_not_fit_beside_the_notebooks_copy_runs_in_the_notebook(new_notebook):
    notebook = new_notebook()
    start(
        notebook, "import nbgpu\nA = torch.ones(int(torch.cuda.mem_get_info()[0] * 0.6) // 4, device='cuda')"
    )
    cell = notebook.run("%%gpu_map\nout = []\nfor i in range(3):\n  out.append(f(A[i].item() + i))")
    assert notebook.value("out") == [2, 5, 10] and "runs in the notebook" in cell.stdout
    assert "--share A" in cell.stdout
