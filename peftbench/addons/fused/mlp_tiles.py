"""The MLP of a long micro-batch, some tokens at a time, so that gate and up never exist whole.

Only the input is kept, and each tile's backward pass redoes its gate and up. Under a checkpoint that costs nothing:
the checkpoint's own second pass stops at the last tensor that is saved, which is before the first tile's matmuls.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .activation import Activation
from .compat import has_saved_tensor_hooks
from .layers import Linear, as_arguments, from_arguments, has_dropout, restore, save
from .mlp import SwiGluAndDown, gate_and_up, through_mlp
from .mlp import mlp as whole_mlp

TILE_TOKENS = 8192


def suits(x: Tensor, layers: list[Linear]) -> bool:
    """Hooks on saved tensors stand for a checkpoint or for offloading, so for a job that is short of memory.

    Dropout's masks depend on the tiles, and must be the same in two passes of which only one has hooks.
    """
    return len(x) > TILE_TOKENS and (has_saved_tensor_hooks() or has_dropout(layers))


def for_tile(layers: list[Linear], index: int) -> list[Linear]:
    """The kernels count rows from the start of a tile, so each tile needs dropout seeds of its own."""
    return [
        layer._replace(dropout=layer.dropout._replace(seed=layer.dropout.seed ^ index)) if layer.dropout else layer
        for layer in layers
    ]


def mlp(x: Tensor, gain: Tensor, eps: float, layers: list[Linear], activation: Activation) -> Tensor:
    """As `mlp.mlp`, with no norm after it."""
    tiles = [(tile, for_tile(layers, index)) for index, tile in enumerate(x.split(TILE_TOKENS))]
    if not has_saved_tensor_hooks():
        return torch.cat([whole_mlp(tile, gain, eps, own, activation) for tile, own in tiles])
    promises = [Promise.apply(tile, gain, eps, activation, *as_arguments(own)) for tile, own in tiles]
    outputs = []
    for (tile, own), (skip, promise) in zip(tiles, promises, strict=True):
        with torch.no_grad():
            first_half = gate_and_up(tile, gain, eps, own, activation)
        outputs.append(SwiGluAndDown.apply(skip, promise, own[-1].b, first_half, own, activation))
        del first_half  # Before the next is made.
    return torch.cat(outputs)


class Promise(torch.autograd.Function):
    """`GateAndUp`, with its work left to the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, activation: Activation, *arguments: Any) -> Any:
        ctx.eps = eps
        ctx.activation = activation
        save(ctx, (x, gain), from_arguments(arguments))
        return x.view_as(x), x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_skip: Tensor, d_out: Tensor) -> tuple[Any, ...]:
        (x, gain), layers = restore(ctx)
        first_half = gate_and_up(x, gain, ctx.eps, layers, ctx.activation)
        ctx.way_back = first_half.way_back
        kept = first_half.for_backward()
        del first_half  # With the activation, which is not needed.
        return through_mlp(ctx, [x, gain, *kept], layers, d_skip, d_out)
