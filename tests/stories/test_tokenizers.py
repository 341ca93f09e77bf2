"""A fast tokenizer serves item after item, and yet no item sees what another has done to it."""

import pytest

from tests.stories.libraries import needs
from tests.stories.whole_loops import ends_as_plainly, like_the_plain_loop

pytestmark = pytest.mark.libraries

CORE = """
import nbgpu, os, tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
def model_of(*words): return models.WordPiece({w: i for i, w in enumerate(["?", *words])}, unk_token="?")
core = tokenizers.Tokenizer(model_of("a", "b"))
core.normalizer = normalizers.BertNormalizer()
core.pre_tokenizer = pre_tokenizers.Whitespace()
core.add_tokens(["<old>"])
core.enable_truncation(9, direction="left")
out = []
"""
WRAPPED = f"""{CORE}
import transformers
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="?")
"""
COUNTED = """
class Counted:
    "Notes each time that a worker opens it."
    def __init__(self, content): self.content = content
    def __setstate__(self, state):
        vars(self).update(state)
        with open("opened", "a") as file: print(os.getpid(), file=file)
open("opened", "w").close()
"""
CHANGES = [
    "core.add_tokens(['new'])",
    "core.add_special_tokens(['<old>'])",
    "core.normalizer = normalizers.NFD()",
    "core.normalizer.lowercase = False",
    "core.pre_tokenizer = pre_tokenizers.Digits()",
    "core.post_processor = processors.BertProcessing(('a', 1), ('b', 2))",
    "core.decoder = decoders.WordPiece()",
    "core.model = model_of('b', 'a')",
    "core.model.unk_token = 'a'",
    "core.train_from_iterator(['c'])",
    "core.__setstate__(core.to_str().replace('\"a\"', '\"c\"').encode())",
    "core.enable_padding(length=7)",
    "core.no_truncation()",
]


@pytest.mark.parametrize("change", [*CHANGES, "core.note = 1"])
def test_an_items_change_reaches_no_other(notebook, change):
    notebook.run(CORE)
    notebook.run(f"%%gpu_map j in range(9) -o r\nseen = core.to_str(), dict(vars(core))\n{change}\nseen")
    assert notebook.value("list(r) == [(core.to_str(), {})] * 9")


def test_a_module_that_only_its_extension_holds_arrives_as_itself(notebook):
    notebook.run("from tokenizers import trainers")
    notebook.run("%%gpu_map n in [5, 9] -o r\ntrainers.BpeTrainer(vocab_size=n).vocab_size, trainers")
    assert notebook.value("list(r) == [(5, trainers), (9, trainers)]")


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_pass_changes_reaches_the_next(notebook, change):
    before = f"""{CORE}
def look(j):
    seen = core.token_to_id("a"), core.padding, core.truncation, repr(core.normalizer)
    if j > 0: {change}
    return seen
"""
    ends_as_plainly(notebook, before, "for j in range(4):\n  out.append(look(j))", "core.to_str()")


@pytest.mark.slow
@needs("transformers")
def test_a_normalizer_that_a_pass_sets_through_transformers_reaches_the_next(notebook):
    look = """
def look(j):
    ids = tokenizer("A")["input_ids"]
    tokenizer.backend_tokenizer.normalizer = normalizers.NFD()
    return ids
"""
    ends_as_plainly(notebook, WRAPPED + look, "for j in range(4):\n  out.append(look(j))")


@pytest.mark.slow
@needs("transformers")
@pytest.mark.parametrize("is_loop", [False, True], ids=["map", "loop"])
def test_padding_and_truncating_needs_no_new_copy(notebook, is_loop):
    before = f"""{WRAPPED}{COUNTED}
held = Counted(tokenizer)
def encode(j):
    held.content.backend_tokenizer.add_tokens(["<old>"])
    return held.content(["a b a b", "b"], padding=j % 2 == 0, truncation=True, max_length=j + 1)["input_ids"]
"""
    if is_loop:
        like_the_plain_loop(notebook, before, "for j in range(12):\n  out.append(encode(j))", "out")
    else:
        notebook.run(before)
        assert notebook.value("list(nbgpu.map(encode, range(12))) == list(map(encode, range(12)))")
    workers = (notebook.folder / "opened").read_text().split()
    assert len(workers) == len(set(workers))
