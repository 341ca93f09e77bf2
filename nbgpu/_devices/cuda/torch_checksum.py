"""Checksums by torch's own operations, where nbgpu's kernel cannot run. They read the memory many times."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

_WORDS = 1 << 21  # in one piece; the work needs room for a few such
_STEP, _MIXER = 0x9E3779B97F4A7C15 - (1 << 64), 0xD6E8FEB86659FD93 - (1 << 64)  # as signed words


def checksums(windows: Sequence[Any]) -> list[int]:
    """A checksum of each of these 1-D tensors of 64-bit words, which lie on one device."""
    import torch

    pieces = [window.split(_WORDS) for window in windows]
    keys = torch.arange(1, min(_WORDS, max(map(len, windows))) + 1, device=windows[0].device) * _STEP
    batches = _batches([piece for each in pieces for piece in each])
    sums = iter(torch.cat([_sums(batch, keys) for batch in batches]).tolist())
    return [xxhash.xxh3_64_intdigest(array("q", itertools.islice(sums, len(each)))) for each in pieces]


def _batches(pieces: list[Any]) -> Iterator[list[Any]]:
    """Joins small pieces, so that a model of many tensors takes few launches."""
    ends = itertools.accumulate(map(len, pieces))
    for _, batch in itertools.groupby(zip(ends, pieces, strict=True), lambda pair: pair[0] // _WORDS):
        yield [piece for _, piece in batch]


def _sums(pieces: list[Any], keys: Any) -> Any:
    """Each word is combined with its position and mixed, as in the kernel. Gives the sum of each piece."""
    import torch

    words = torch.cat([keys[: len(piece)] for piece in pieces]) ^ torch.cat(pieces)
    for _ in range(2):
        words.bitwise_xor_((words >> 32) & 0xFFFFFFFF).mul_(_MIXER)
    words.bitwise_xor_((words >> 32) & 0xFFFFFFFF)
    running = torch.cat([words.new_zeros(1), words.cumsum_(0)])
    return running[[0, *itertools.accumulate(map(len, pieces))]].diff()
