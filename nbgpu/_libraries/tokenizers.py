"""Hugging Face's fast tokenizers, whose state lies in Rust."""

from typing import Any

from nbgpu._objects import traits
from nbgpu._util.libraries import package_of


@traits.UNPICKLED_STATE.register("tokenizers", "Tokenizer")
def _splits_special_tokens(tokenizer: Any) -> object:
    return getattr(tokenizer, "encode_special_tokens", None)  # An old version has no such switch.


@traits.LASTING_STATE.register("tokenizers", "Tokenizer")
def _vocabulary(tokenizer: Any, owner: object) -> object:
    """A tokenizer of transformers sets the padding and all else anew for every text."""
    is_wrapped = owner is None or package_of(type(owner)) == "transformers"
    return [tokenizer.get_vocab_size()] if is_wrapped else None
