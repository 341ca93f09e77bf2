"""`--share`: the promise that items only read a variable."""

import pytest

from tests.stories.test_copy_reuse import COUNTED, openings

VALUES = (
    "import numpy, torch\nrows, A, net = [[1], [2]], numpy.ones(1 << 18), torch.nn.Linear(1, 1)\nown = []"
)


def test_shared_variables_are_read_without_a_word_and_the_others_are_still_copies(notebook):
    notebook.run(VALUES + "\nholder = {'rows': rows}")
    body = """own.append(j)
holder['j'] = j
len(own), holder['rows'] is rows, int(A.sum()), net(torch.ones(1)).numel()"""
    cell = notebook.run(f"%%gpu_map j in range(8) -o r --share rows,A,net\n{body}")
    assert notebook.value("list(r)") == [(1, True, 1 << 18, 1)] * 8 and "Warning" not in cell.text


@pytest.mark.parametrize("options", ["", "--isolate", "--background"])
@pytest.mark.parametrize(
    ("name", "change"), [("rows", "rows[1][0] = 2.0"), ("A", "A[-1] = 0"), ("net", "net.bias.data += 1")]
)
def test_a_broken_promise_is_reported_by_name(notebook, name, change, options):
    notebook.run(VALUES)
    body = f"if j == 1: {change}\nlen(rows) + len(A) + net.in_features"
    cell = notebook.run(f"%%gpu_map j in range(2) -o r --share rows,A,net {options}\n{body}")
    notebook.wait_for(lambda: "An item has changed" in cell.text)
    assert cell.text.count("An item has changed") == 1 and f"changed `{name}`, though --share" in cell.text


def test_imap_reports_a_broken_promise_at_its_end(notebook):
    notebook.run(VALUES + "\ndef spoil(j): return rows[0].extend([j] * (j == 5))")
    assert "changed `rows`" in notebook.run("list(nbgpu.imap(spoil, range(6), share=['rows']))").text


def test_a_shared_variable_is_opened_once_even_if_it_cannot_be_checked(notebook):
    notebook.run(COUNTED + "thing = Counted('thing', [])\ndef look(x, j): sys.held_thing = x; return j")
    notebook.run(
        "import functools\nr = nbgpu.map(functools.partial(look, thing), range(12), share=['thing'])"
    )
    assert notebook.value("list(r)") == list(range(12)) and openings(notebook, "thing") <= 2


def test_a_call_with_shared_variables_survives_a_crash(notebook):
    notebook.run(VALUES)
    notebook.run(
        "%%gpu_map j in range(6) -o r --share rows --keep-going\nos._exit(1) if j == 5 else len(rows)"
    )
    assert notebook.value("r.completed") == dict.fromkeys(range(5), 2)


def test_an_unknown_name_is_refused(notebook):
    notebook.run(VALUES)
    cell = notebook.attempt("%%gpu_map j in range(2) --share rowz\nj")
    assert "UsageError: `rowz` cannot be shared" in cell.stderr and "Did you mean `rows`?" in cell.stderr
    assert "Did you mean" not in notebook.attempt("%%gpu_map j in range(2) --share nope\nj").stderr
    cell = notebook.fail("nbgpu.map(abs, [1], share=[net])")
    assert cell.error == "OptionError" and "the names of notebook variables" in cell.message


LIBRARIES = """
import networkx, numpy as np, pandas as pd, PIL.Image, tokenizers, torch
from sklearn import feature_extraction, linear_model, neighbors
warnings.simplefilter("ignore", FutureWarning)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, "?"))
frame = pd.DataFrame({"k": [1, 1, 2], "v": 1.0})
"""


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("value", "use"),
    [
        pytest.param(
            "__import__('transformers').PreTrainedTokenizerFast(tokenizer_object=words, pad_token='?')",
            "x(['a'], padding=True, truncation=True, max_length=4)",
            id="tokenizer",
            marks=pytest.mark.slow,
        ),
        ("torch.nn.LSTM(2, 2)", "x.to('cpu')(torch.ones(1, 2))"),
        (
            "torch.nn.utils.weight_norm(torch.nn.Linear(2, 2)); x.weight = x.weight.detach()",
            "x(torch.ones(2))",
        ),
        ("torch.distributions.Categorical(torch.ones(2))", "x.log_prob(torch.tensor(1))"),
        ("nbgpu.DataLoader(torch.utils.data.TensorDataset(torch.ones(4)), 2)", "list(x)"),
        ("neighbors.KNeighborsRegressor(1).fit(np.eye(9), range(9))", "x.predict(np.eye(9))"),
        ("feature_extraction.text.TfidfVectorizer().fit(['one two'])", "x.transform(['two'])"),
        ("PIL.Image.new('L', (4, 4))", "x.resize((2, 2)), x.getpixel((0, 0))"),
        ("frame", "x.groupby('k').sum(), x.rolling(2).mean()"),
        ("frame.groupby('k')", "x.sum(), x.get_group(1)"),
        ("np.ma.masked_less([1.0, 2.0], 2)", "x.filled(), x.mean()"),
        ("networkx.path_graph(3)", "networkx.shortest_path(x, 0, 2), len(x.edges)"),
    ],
    ids=lambda text: text[:30],
)
def test_a_librarys_own_caches_and_counters_break_no_promise(notebook, value, use):
    notebook.run(f"{LIBRARIES}x = {value}")
    assert "has changed" not in notebook.run(f"%%gpu_map j in range(2) -o r --share x\n{use}\nj").text


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("value", "change"),
    [
        ("linear_model.Ridge()", "x.fit([[0], [1]], [0, 1])"),
        ("torch.nn.Sequential(torch.nn.Dropout())", "x[0].eval()"),
        ("torch.nn.Sequential(torch.nn.Linear(2, 1))", "x(torch.ones(2)).backward()"),
        ("torch.nn.Sequential(torch.nn.BatchNorm1d(2))", "x(torch.eye(2))"),
        ("networkx.path_graph(3)", "x.add_edge(0, 2)"),
        ("frame", "x['new'] = 1"),
        ("[torch.Generator()]", "torch.rand(1, generator=x[0])"),
        ("type('Own', (), {})()", "x._cache = 1"),
    ],
    ids=lambda text: text[:30],
)
def test_a_change_to_a_librarys_object_breaks_the_promise(notebook, value, change):
    notebook.run(f"{LIBRARIES}x = {value}")
    text = notebook.run(f"%%gpu_map j in range(2) -o r --share x\n{change}\nj").text
    assert "has changed `x`" in text and "only its own copy" not in text
