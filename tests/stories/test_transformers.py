"""A transformers model gives its hidden states in a process that has never built one of its class."""

import pytest

from tests.stories.libraries import needs, own_kernel

pytestmark = [pytest.mark.slow, needs("transformers")]

# Each test takes another class, which no process has built before it.
MODELS = """
import torch, transformers
def build(kind):
    sizes = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8, vocab_size=9)
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
def depth(model):
    return len(model(torch.tensor([[2, 3]]), output_hidden_states=True).hidden_states or ())
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, pool_options):
    for kernel in own_kernel(tmp_path_factory.mktemp("transformers"), pool_options):
        kernel.run(MODELS)
        yield kernel


def test_a_model_that_is_a_variable(notebook):
    notebook.run("model = build('bert')")
    for _ in range(2):  # The notebook's own call leaves hooks on the model.
        assert notebook.value("list(nbgpu.map(lambda i: depth(model), range(2)))") == [3, 3]
        assert notebook.value("depth(model)") == 3


def test_a_model_that_is_an_item(notebook):
    assert notebook.value("list(nbgpu.map(depth, [build('electra')]))") == [3]


def test_a_model_that_is_a_result(notebook):
    assert notebook.value("depth(nbgpu.map(build, ['roberta'])[0])") == 3


def test_a_model_that_a_pass_has_built(notebook):
    notebook.run("%%gpu_map\nfor kind in ['ernie']:\n    model = build(kind)")
    assert notebook.value("depth(model)") == 3


def test_a_version_that_has_no_table_of_outputs(notebook):
    notebook.run("from unittest import mock\nmodel = build('bert')")
    notebook.run("""
with mock.patch.dict(vars(transformers.modeling_utils)) as names:
    names.pop("_CAN_RECORD_REGISTRY", None)
    shapes = nbgpu.map(lambda each: each(torch.tensor([[2, 3]]))[0].shape, [model])
""")
    assert notebook.value("tuple(shapes[0])") == (1, 2, 8)
