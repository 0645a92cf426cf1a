"""On Hopper, the MLP's activation and its adapters' thin products run in the epilogues of matmuls of our own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation import Activation
from ..low_rank import Sums
from .launch import boxes, launch

TUNE = {"PINGPONG": 1, "HALVES": 2, "COLUMNS": 192, "BAND": 8, "EVICT": 1}
FORWARD = {"STAGES": 5}
BACKWARD = {"STAGES": 4, "THIN": 1, "PREFETCH": 1}


class Adapters(NamedTuple):
    """Of gate, up and down, which have one rank. `low` is gate's and then up's, or that of a layer which is both."""

    low: Tensor
    gate_b: Tensor
    up_b: Tensor
    scale: float
    down_a: Tensor


def gate_and_up(
    x: Tensor, weights: Any, outs: Any, adapters: Any, activation: Activation
) -> tuple[Tensor, Tensor | None]:
    """Fill `outs` with gate and up, terms included. Returns their activation, and its product with down's `a`."""
    T = TUNE | FORWARD
    rows = 64 * T["HALVES"] * (1 if T["PINGPONG"] else 2)
    half = T["COLUMNS"] // 2
    low, gate_b, up_b, scale, down_a = adapters or [None] * 5
    rank = len(down_a) if adapters else 0
    term_depth = low.shape[1] if adapters else 0
    scaled = low * scale if adapters else None
    hidden = x.new_empty(outs[0].shape)
    down_low = x.new_zeros(len(x), rank, dtype=torch.float32) if adapters else None
    arguments = [
        boxes(x, rows, 64), *(boxes(weight, half, 64) for weight in weights),
        boxes(scaled, rows, 64), boxes(gate_b, half, 64), boxes(up_b, half, 64),
        *(boxes(out, 16, 32) for out in (*outs, hidden)),
        down_a, down_low, term_depth - rank, *hidden.shape, x.shape[1],
    ]  # fmt: skip
    launch(x.device, "gate_up", arguments, RANK=rank, TERM_DEPTH=term_depth, SLOPE=activation.slope, CUBIC=activation.cubic, **T)
    return hidden, down_low.to(x.dtype) if adapters else None


def gate_and_up_backward(
    d_out: Tensor, down_weight: Tensor, outs: Any, d_outs: Any, adapters: Any, d_down_low: Any, sums: Sums,
    activation: Activation,
) -> None:  # fmt: skip
    low, gate_b, up_b, scale, down_a = adapters or [None, None, None, 0.0, None]
    rank = len(down_a) if adapters else 0
    lows = (low[:, :rank], low[:, -rank:]) if adapters else (None, None)
    arguments = [
        boxes(d_out, 128, 64), boxes(down_weight, 32, 64), boxes(d_down_low, 128, 64), boxes(down_a, 32, 64),
        *(boxes(matrix, 128, 64) for matrix in (*outs, *d_outs)),
        *(boxes(matrix, 128, 16) for matrix in (*lows, d_down_low)), boxes(gate_b, 64, 16), boxes(up_b, 64, 16),
        *sums, low.shape[1] if adapters else 0, float(scale), *outs[0].shape, d_out.shape[1],
    ]  # fmt: skip
    launch(d_out.device, "gate_up_backward", arguments, RANK=rank, SLOPE=activation.slope, CUBIC=activation.cubic, **TUNE | BACKWARD)


ON = {'mlp', 'forward', 'backward'}
PROJECT = {}


def suits(x: Tensor, layers: Any, activation: Activation) -> bool:
    return 'mlp' in ON and x.is_cuda


def project(pairs: Any, term: Any, bias: Any, skip: Any, transposed: bool) -> Tensor:
    x, weight = pairs[0]
    out = x.new_empty(len(x), weight.shape[transposed])

    def cost(columns: int) -> float:
        tiles = -(-len(out) // 256) * -(-out.shape[1] // columns)
        return -(-tiles // 66) * (columns + 32)

    T = {"PINGPONG": 0, "HALVES": 1, "COLUMNS": min((256, 224, 192, 128), key=cost), "BAND": 8, "EVICT": 0, "STAGES": 4} | PROJECT
    rows = 64 * T["HALVES"] * (1 if T["PINGPONG"] else 2)

    def factors(left: Any, right: Any) -> list[Any]:
        return [boxes(left, rows, 64), boxes(right, 32 if transposed else T["COLUMNS"] // 2, 64)]

    arguments = []
    for left, right in [*pairs, (None, None), (None, None)][:3]:
        arguments += [*factors(left, right), 0 if left is None else left.shape[1]]
    arguments += [*factors(*term or (None, None)), boxes(out, 16, 32), bias, skip, *out.shape]
    launch(x.device, "project", arguments, TRANSPOSED=int(transposed), TERM_DEPTH=term[0].shape[1] if term else 0, **T)
    return out
