"""A Triton kernel that decodes the NF4 weights of `quantise`, to the values that bitsandbytes gives."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import DryRun

BLOCK = 64  # Weights that share a scale.
# What each of the 16 codes stands for (Dettmers et al., "QLoRA", 2023).
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
TILING = (1024, 4)  # Words of eight codes that a program decodes, and its warps. Chosen on an H100.


@functools.cache
def levels_on(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


@triton.jit
def decode_kernel(
    codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, out: tl.tensor, count: tl.tensor,
    BLOCK: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    words = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)[:, None]
    places = tl.arange(0, 8)[None, :]
    inside = words < count
    packed = tl.load(codes + words, inside, 0)
    scale = tl.load(scales + words // (BLOCK // 8), inside, 0.0).to(tl.float32)
    code = (packed >> (4 * (places ^ 1))) & 15  # The first of a byte's two codes is its high half.
    tl.store(out + 8 * words + places, tl.load(levels + code) * scale, inside)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """The float matrix, in the dtype of the scales. Its rows must be whole blocks."""
    out = scales.new_empty(len(scales), BLOCK * scales.shape[1])
    if not DryRun.active:  # A fake table must not stay in the cache.
        words, warps = TILING
        grid = (triton.cdiv(codes.numel(), words),)
        levels = levels_on(out.device)
        decode_kernel[grid](codes.view(torch.int32), scales, levels, out, codes.numel(), BLOCK, words, num_warps=warps)
    return out
