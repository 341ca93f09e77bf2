"""Whole loops over the objects of real libraries, which keep caches, counters and state of their own.

Every loop must leave the plain cell's values. One whose passes are independent must also run in the workers.
"""

import pytest

from tests.stories.libraries import needs, own_kernel
from tests.stories.test_real_loops import GPT, TRANSFORMERS
from tests.stories.whole_loops import nearly, start

pytestmark = pytest.mark.slow

# A loop wraps its costly call in `with_pid`. That needs the call's value, so it cannot run elsewhere.
NAMES = """
__import__("warnings").simplefilter("always", nbgpu.Warning)
def with_pid(value): return value, os.getpid()
out, pids = [], []
"""
CLASSIFIER = """
torch.manual_seed(0)
net = nn.Linear(3, 3).to(device).eval()
batches = [(torch.randn(8, 3), torch.randint(3, (8,))) for _ in range(6)]
"""
TREES = """
from xgboost import XGBClassifier
rows = np.random.default_rng(0).normal(size=(60, 3))
labels = rows.argmax(1)
model = XGBClassifier(n_estimators=2, max_depth=2, n_jobs=1)
"""
CART_POLE = "import gymnasium\nenv = gymnasium.make('CartPole-v1')\n"


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, pool_options):
    yield from own_kernel(tmp_path_factory.mktemp("library-loops"), pool_options)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_device(request):
    return f"device = torch.device({request.param!r})\n"


def gives_the_plain_values(notebook, before, loop, check="out"):
    """Run the loop under the magic and then plainly, compare the values of `check`, and tell where it ran.

    The magic comes first, so that it meets whatever a library does only on its first use.
    """
    start(notebook, NAMES + before)
    cell = notebook.run(f"%%gpu_map\n{loop}")
    values, is_here = notebook.value(check), notebook.value("[pid == os.getpid() for pid in pids]")
    start(notebook, NAMES + before)
    notebook.run(loop, history=False)
    assert values == nearly(notebook.value(check))
    assert ": Warning:" not in cell.text  # A library's own have longer names.
    assert "Traceback" not in cell.text  # as from a pass that was stopped
    return cell, is_here


def runs_in_the_workers(notebook, before, loop, check="out"):
    """The same, with at most one pass in the notebook: the price of state that is made on first use."""
    cell, is_here = gives_the_plain_values(notebook, before, loop, check)
    assert len(is_here) >= 4 and sum(is_here) <= 1, f"{is_here}\n{cell.text}"


@needs("torchmetrics")
@pytest.mark.parametrize(
    ("metric", "use"),
    [
        ("accuracy", "metric.update(logits, y.to(device))"),
        ("accuracy", "metric(logits, y.to(device))"),
        ("accuracy", "out.append(metric(logits, y.to(device)).item())"),
        (
            "MetricCollection([accuracy, F1Score(**task), AUROC(**task)])",
            "metric.update(logits, y.to(device))",
        ),
        ("MetricCollection([accuracy, F1Score(**task), AUROC(**task)])", "metric(logits, y.to(device))"),
    ],
    ids=["update", "call", "value", "collection-update", "collection-call"],
)
def test_a_metric_of_torchmetrics(notebook, on_device, metric, use):
    before = f"""{on_device}{CLASSIFIER}
from torchmetrics import AUROC, Accuracy, F1Score, MetricCollection
task = dict(task="multiclass", num_classes=3)
accuracy = Accuracy(**task)
metric = {metric}.to(device)
def scores(found): return listed([*map(float, found.values())] if isinstance(found, dict) else found)
"""
    loop = f"""
for x, y in batches:
    with torch.no_grad():
        logits, pid = with_pid(net(x.to(device)))
    {use}
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop, "out, scores(metric.compute())")


@needs("evaluate")
@pytest.mark.parametrize(
    ("use", "check"), [("add_batch", "metric.compute()"), ("compute", "out")], ids=["add_batch", "compute"]
)
def test_a_metric_of_evaluate(notebook, on_device, use, check):
    before = f"""{on_device}{CLASSIFIER}
import datasets, evaluate, tempfile
class Matches(evaluate.Metric):
    def _info(self):
        columns = dict.fromkeys(["predictions", "references"], datasets.Value("int64"))
        return evaluate.MetricInfo(description="", citation="", features=datasets.Features(columns))
    def _compute(self, predictions, references):
        return dict(right=int(np.equal(predictions, references).sum()), of=len(references))
metric = Matches(cache_dir=tempfile.mkdtemp(dir="."))
"""
    call = f"metric.{use}(predictions=guesses, references=y)"
    loop = f"""
for x, y in batches:
    guesses, pid = with_pid(net(x.to(device)).argmax(1))
    {f"out.append({call})" if use == "compute" else call}
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop, check)


@needs("diffusers")
@pytest.mark.parametrize(
    "pipeline",
    ["DDPMPipeline(unet, diffusers.DDPMScheduler())", "DDIMPipeline(unet, diffusers.DDIMScheduler())"],
    ids=["ddpm", "ddim"],
)
def test_a_diffusion_pipeline(notebook, on_device, pipeline):
    before = f"""{on_device}
import diffusers
torch.manual_seed(0)
unet = diffusers.UNet2DModel(
    sample_size=4, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4,
    down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
)
pipe = diffusers.{pipeline}.to(device)
pipe.set_progress_bar_config(disable=True)
"""
    loop = """
for seed in range(6):
    generator = torch.Generator(device).manual_seed(seed)
    result, pid = with_pid(pipe(generator=generator, num_inference_steps=2, output_type="np"))
    out.append(float(result.images.mean()))
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop, "out, listed(pipe.scheduler.timesteps)")


@needs("diffusers", "transformers")
@pytest.mark.parametrize(
    "scheduler", ["PNDMScheduler", "EulerDiscreteScheduler", "DPMSolverMultistepScheduler"]
)
def test_stable_diffusion_over_prompts(notebook, on_device, scheduler):
    before = f"""{on_device}{TRANSFORMERS}
import diffusers
diffusers.logging.set_verbosity_error()
small = dict(block_out_channels=(8,), layers_per_block=1, norm_num_groups=4)
unet = diffusers.UNet2DConditionModel(
    sample_size=8, cross_attention_dim=16, attention_head_dim=2, **small,
    down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
)
text = transformers.CLIPTextConfig(
    vocab_size=config.vocab_size, hidden_size=16, intermediate_size=16,
    num_hidden_layers=1, num_attention_heads=2,
)
tokenizer.model_max_length = 20
pipe = diffusers.StableDiffusionPipeline(
    diffusers.AutoencoderKL(**small), transformers.CLIPTextModel(text).eval(), tokenizer, unet,
    diffusers.{scheduler}(steps_offset=1), None, None, requires_safety_checker=False,
).to(device)
pipe.set_progress_bar_config(disable=True)
"""
    loop = """
for seed, prompt in enumerate(texts):
    generator = torch.Generator(device).manual_seed(seed)
    result, pid = with_pid(pipe(prompt, generator=generator, num_inference_steps=4, output_type="np"))
    out.append(float(result.images.mean()))
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop, "out, pipe.guidance_scale, listed(pipe.scheduler.timesteps)")


@needs("transformers")
def test_the_hidden_states_of_a_transformer(notebook, on_device):
    before = f"{on_device}{TRANSFORMERS}\nmodel = transformers.AutoModel.from_pretrained('bert').to(device)"
    loop = """
for text in texts:
    inputs = tokenizer(text, return_tensors="pt").to(device)
    with torch.no_grad():
        output, pid = with_pid(model(**inputs, output_hidden_states=True))
    out.append([listed(state[0, 1]) for state in output.hidden_states])
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop)


@needs("transformers")
def test_a_pipeline_of_transformers(notebook, on_device):
    before = f"{on_device}{TRANSFORMERS}\n"
    before += "classify = transformers.pipeline('text-classification', 'bert', device=device)"
    loop = """
for text in texts:
    result, pid = with_pid(classify(text, truncation=True))
    out += result
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop)


@needs("keras")
def test_predict_of_keras(notebook, on_device):
    """Keras takes the GPU by itself, where there is one."""
    before = """
import keras
keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((3,)), *layers])
"""
    loop = """
for scale in range(6):
    predictions, pid = with_pid(model.predict(X.numpy() * scale, verbose=0))
    out.append(listed(predictions))
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop)


@pytest.mark.parametrize("grad", [False, True])
def test_a_pruned_module(notebook, on_device, grad):
    before = f"""{on_device}
from torch.nn.utils import prune
net = make().to(device).eval()
prune.l1_unstructured(net[0], "weight", amount=0.5)
"""
    loop = f"""
for row in X:
    with torch.set_grad_enabled({grad}):
        y, pid = with_pid(net(row[None].to(device)))
    out.append(y.item())
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop, "out, listed(net[0].weight)")


@needs("xgboost", "sklearn")
def test_refitting_a_multiclass_xgboost_classifier(notebook):
    loop = """
for fold in range(5):
    is_held_out = np.arange(len(rows)) % 5 == fold
    model.fit(rows[~is_held_out], labels[~is_held_out])
    predictions, pid = with_pid(model.predict_proba(rows[is_held_out]))
    out.append(listed(predictions))
    pids.append(pid)
"""
    runs_in_the_workers(notebook, TREES, loop, "out, model.objective, listed(model.predict_proba(rows))")


@needs("sklearn")
@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
def test_queries_of_nearest_neighbours(notebook, algorithm):
    before = f"""
from sklearn.neighbors import NearestNeighbors
index = NearestNeighbors(n_neighbors=2, algorithm={algorithm!r}).fit(X.numpy())
"""
    loop = """
for row in X.numpy():
    (distances, _), pid = with_pid(index.kneighbors([row]))
    out.append(listed(distances))
    pids.append(pid)
"""
    runs_in_the_workers(notebook, before, loop)


@needs("gymnasium")
def test_episodes_that_each_reset_their_environment(notebook):
    loop = """
for seed in range(6):
    observation, _ = env.reset(seed=seed)
    total, is_over = 0, False
    while not is_over:
        (observation, reward, has_fallen, is_cut, _), pid = with_pid(env.step(int(observation[2] > 0)))
        total, is_over = total + reward, has_fallen or is_cut
    out.append(total)
    pids.append(pid)
"""
    runs_in_the_workers(notebook, CART_POLE, loop, "out, listed(env.unwrapped.state), env.np_random.random()")


@needs("jax")
def test_a_chain_of_jax_keys(notebook):
    loop = """
for scale in range(6):
    key, sub = jax.random.split(key)
    draw, pid = with_pid(jax.random.normal(sub, (2,)) * scale)
    out.append(listed(draw))
    pids.append(pid)
"""
    before = "import jax\nkey = jax.random.key(0)"
    runs_in_the_workers(notebook, before, loop, "out, jax.random.key_data(key).tolist()")


@needs("transformers")
def test_a_key_value_cache(notebook, on_device):
    loop = """
for token in [2, 7, 9, 11]:
    with torch.no_grad():
        logits = model(torch.tensor([[token]], device=device), past_key_values=cache).logits
    out.append(listed(logits[0, -1, :3]))
"""
    before = f"{on_device}{GPT}\ncache = transformers.DynamicCache()"
    gives_the_plain_values(notebook, before, loop, "out, cache.get_seq_length()")


@needs("gymnasium")
def test_an_environment_that_each_pass_steps(notebook):
    loop = "for action in [0, 1, 1, 0, 1]:\n    out.append(listed(env.step(action)[0]))"
    gives_the_plain_values(
        notebook, f"{CART_POLE}env.reset(seed=0)", loop, "out, listed(env.unwrapped.state)"
    )


@needs("xgboost", "sklearn")
@pytest.mark.parametrize("earlier", ["model", "model.get_booster()"])
def test_xgboost_that_goes_on_from_its_own_trees(notebook, earlier):
    loop = f"""
for first in range(3):
    model.fit(rows[first:], labels[first:], xgb_model={earlier})
    out.append(listed(model.predict_proba(rows[:2])))
"""
    check = "out, model.get_booster().num_boosted_rounds()"
    gives_the_plain_values(notebook, f"{TREES}model.fit(rows, labels)", loop, check)
