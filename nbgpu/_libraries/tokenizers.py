"""Hugging Face's fast tokenizers, whose state lies in Rust.

A tokenizer's pickle has its whole vocabulary, and takes milliseconds to make. So a worker reads the small
parts directly, and counts the calls that could change the rest. It counts all that are not listed here.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from nbgpu._objects import traits
from nbgpu._util.libraries import in_worker, package_of

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_SET_FOR_EACH_TEXT = ("padding", "truncation", "encode_special_tokens")
_UNCOUNTED = {  # They change nothing, or only what is read directly.
    *(*_STAGES, *_SET_FOR_EACH_TEXT, "enable_padding", "no_padding", "enable_truncation", "no_truncation"),
    *("encode", "encode_batch", "encode_batch_fast", "decode", "decode_batch", "post_process"),
    *("async_encode", "async_encode_batch", "async_encode_batch_fast", "async_decode_batch"),
    *("get_vocab", "get_vocab_size", "get_added_tokens_decoder", "id_to_token", "token_to_id"),
    *("num_special_tokens_to_add", "save", "to_str", "__getstate__", "__getnewargs__", "__dict__"),
}
_ADDERS = ("add_tokens", "add_special_tokens")

_edits: collections.Counter[int] = collections.Counter()  # by the tokenizer's id
_counted_classes: set[type] = set()


@traits.OPAQUE_STATE.register("tokenizers", "Tokenizer")
def _state(tokenizer: Any) -> object:
    if type(tokenizer) in _counted_classes:
        return _settings(tokenizer), _lasting_parts(tokenizer)
    return _settings(tokenizer), tokenizer.to_str()


@traits.LASTING_STATE.register("tokenizers", "Tokenizer")
def _lasting_state(tokenizer: Any, owner: object) -> object:
    """A tokenizer of transformers sets the padding and the truncation anew for every text."""
    is_wrapped = owner is None or package_of(type(owner)) == "transformers"
    try:
        return _lasting_parts(tokenizer) if is_wrapped else _state(tokenizer)
    except Exception:  # A stage that is written in Python has no state to read.
        return None


@traits.SCRATCH.register("tokenizers", "Tokenizer")
def _scratch(tokenizer: Any) -> Callable[[], None]:
    return functools.partial(_put_settings, tokenizer, _settings(tokenizer))


def _settings(tokenizer: Any) -> list[Any]:
    """The values of `_SET_FOR_EACH_TEXT`. An old version has no switch for special tokens."""
    return [getattr(tokenizer, name, None) for name in _SET_FOR_EACH_TEXT]


def _put_settings(tokenizer: Any, settings: list[Any]) -> None:
    if _settings(tokenizer) == settings:
        return
    padding, truncation, splits_special_tokens = settings
    with contextlib.suppress(Exception):  # The check that follows sees what has not been put back.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if padding is not None:
            tokenizer.enable_padding(**padding)
        if truncation is not None:
            tokenizer.enable_truncation(**truncation)
        if splits_special_tokens is not None:
            tokenizer.encode_special_tokens = splits_special_tokens


def _lasting_parts(tokenizer: Any) -> list[object]:
    """The stages, the model's options, and what tells of a change to the vocabulary."""
    stages = [getattr(tokenizer, name) for name in _STAGES]
    model = tokenizer.model
    model_class: Any = type(model)
    return [
        [None if stage is None else stage.__getstate__() for stage in stages],
        {name: getattr(model, name) for name in _options_of(model_class)},
        tokenizer.get_vocab_size(),
        _edits[id(tokenizer)],
    ]


@functools.cache
def _options_of(model_class: Any) -> list[str]:
    members = vars(model_class).items()
    return [name for name, member in members if isinstance(member, types.GetSetDescriptorType)]


@in_worker("tokenizers")
def _count_edits(module: Any) -> None:
    cls = module.Tokenizer
    with contextlib.suppress(TypeError):  # The class is immutable, and its instances are read whole.
        for name, member in list(vars(cls).items()):
            if name in _UNCOUNTED:
                continue
            if name in _ADDERS and hasattr(cls, "get_added_tokens_decoder"):
                setattr(cls, name, _counting_new_tokens(member))
            elif isinstance(member, types.MethodDescriptorType):
                setattr(cls, name, _counting(member))
            elif isinstance(member, types.GetSetDescriptorType):
                # All that can be changed through the model are its options.
                get = member.__get__ if name == "model" else _counting(member.__get__)
                setattr(cls, name, property(get, _counting(member.__set__), doc=member.__doc__))
        _counted_classes.add(cls)


def _counting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(tokenizer: Any, /, *args: Any, **keywords: Any) -> Any:
        _edits[id(tokenizer)] += 1
        return method(tokenizer, *args, **keywords)

    return call


def _counting_new_tokens(method: Callable[..., Any]) -> Callable[..., Any]:
    """`_counting` for a method that adds tokens. Adding those that are there already is no edit."""

    @functools.wraps(method)
    def call(tokenizer: Any, /, *args: Any, **keywords: Any) -> Any:
        before = repr(sorted(tokenizer.get_added_tokens_decoder().items()))
        try:
            return method(tokenizer, *args, **keywords)
        finally:
            _edits[id(tokenizer)] += repr(sorted(tokenizer.get_added_tokens_decoder().items())) != before

    return call
