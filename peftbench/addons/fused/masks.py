"""Dropout's mask as a function of a seed, a row and a column. A kernel makes it where it needs it, so none is stored.

Philox gives each row a key. An element's random number is an integer hash of that key and its column, which costs a
few instructions in any layout of a tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Dropout(NamedTuple):
    """It only zeroes. The factor 1 / (1 - rate) belongs to the adapter's scale."""

    seed: Any  # A tensor of one int64 on the device, so that each replay of a CUDA graph can draw another.
    rate: float


def mask_arguments(dropout: Dropout | None) -> tuple[Tensor | None, int]:
    """As the kernels take it: the seed, and the int32 below which an element is dropped."""
    if dropout is None:
        return None, 0
    return dropout.seed, int(dropout.rate * 2**32) - 2**31


@triton.jit
def kept(seed: tl.tensor, threshold: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    keys = tl.randint(seed, rows.to(tl.int32)).to(tl.uint32)
    bits = keys[:, None] + (columns.to(tl.uint32) * 0x61C88647)[None, :]  # Steps of the golden ratio.
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD  # The multipliers are from Wellons' search for hashes of low bias.
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits.to(tl.int32, bitcast=True) >= threshold
