"""Frozen layers with their adapters, as plain tensors. Activations are matrices with a row for each token.

An adapter's term is never a matrix of its own. On Hopper it is part of the frozen matmul. Elsewhere that is cuBLAS's,
and the term is written where the matmul then accumulates, or added in a pass that is made anyway.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fp8 import matmuls as fp8
from . import dropout, hopper, low_rank, nf4, pointwise
from .low_rank import Term
from .masks import Dropout


class Linear(NamedTuple):
    """A frozen layer and its adapter. With no adapter, `a` and `b` are None.

    A quantised weight has `row_scales`: in FP8 one for each row, and in NF4 one for each block of each row.
    """

    weight: Tensor
    bias: Tensor | None
    a: Any
    b: Any
    scale: float
    row_scales: Any = None
    dropout: Dropout | None = None  # All adapters of a block have one, or none has.
    decoding: Any = None  # Of 4-bit codes.

    @property
    def is_fp8(self) -> bool:
        return self.row_scales is not None and self.row_scales.ndim == 1

    @property
    def is_nf4(self) -> bool:
        return self.row_scales is not None and self.row_scales.ndim == 2

    def matrix(self) -> Tensor:
        """The weight for a float matmul. An NF4 one is decoded anew each time, so that no float copy is kept."""
        return nf4.decode(self.weight, self.row_scales, self.decoding) if self.is_nf4 else self.weight


def as_arguments(layers: Iterable[Linear]) -> list[Any]:
    """Autograd sees only the tensors that are arguments of their own."""
    return list(itertools.chain(*layers))


def from_arguments(arguments: Sequence[Any]) -> list[Linear]:
    size = len(Linear._fields)
    return [Linear(*arguments[start : start + size]) for start in range(0, len(arguments), size)]


def save(ctx: Any, tensors: Sequence[Tensor | None], layers: list[Linear]) -> None:
    ctx.settings = [(layer.scale, layer.dropout, layer.decoding) for layer in layers]
    of_layers = [(layer.weight, layer.bias, layer.a, layer.b, layer.row_scales) for layer in layers]
    ctx.save_for_backward(*itertools.chain(*of_layers), *tensors)


def restore(ctx: Any) -> tuple[list[Any], list[Linear]]:
    """What `save` was given."""
    saved = iter(ctx.saved_tensors)
    layers = []
    for scale, its_dropout, decoding in ctx.settings:
        weight, bias, a, b, row_scales = itertools.islice(saved, 5)
        layers.append(Linear(weight, bias, a, b, scale, row_scales, its_dropout, decoding))
    return list(saved), layers


def layer_gradients(d_as: Sequence[Any], d_bs: Sequence[Any]) -> list[Any]:
    """In the order of `as_arguments`."""
    pairs = zip(d_as, d_bs, strict=True)
    return [value for d_a, d_b in pairs for value in (None, None, d_a, d_b, None, None, None, None)]


def has_dropout(layers: list[Linear]) -> bool:
    return any(layer.dropout for layer in layers)


def masks_of(layers: list[Linear]) -> dropout.Masks:
    return [(len(layer.a), layer.dropout) for layer in layers if layer.dropout]


def shrink(x: Tensor, layers: list[Linear]) -> tuple[Any, Any]:
    """The layers' `a` matrices stacked, and `x` through all of them."""
    matrices = [layer.a for layer in layers if layer.a is not None]
    if not matrices:
        return None, None
    stacked = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
    if has_dropout(layers):
        return stacked, dropout.shrink(x.contiguous(), stacked, masks_of(layers))
    return stacked, x @ stacked.T


def shrink_backward(x: Any, layers: list[Linear], d_low: Any) -> list[Any]:
    """The gradient of each `a`. Without adapters, `x` is not read."""
    if has_dropout(layers):
        return by_layer(dropout.shrink_backward(x.contiguous(), masks_of(layers), d_low), layers, 0)
    return by_layer(None if d_low is None else d_low.T @ x, layers, 0)


def by_layer(joined: Any, layers: list[Linear], dim: int) -> list[Any]:
    """Each layer's part of a matrix that `shrink` made, or of its gradient."""
    if joined is None:
        return [None] * len(layers)
    ranks = [0 if layer.a is None else len(layer.a) for layer in layers]
    return [part if rank else None for part, rank in zip(joined.split_with_sizes(ranks, dim), ranks, strict=True)]


def frozen(x: Tensor, layers: list[Linear]) -> list[Tensor]:
    """`x` through each layer without its adapter."""
    if layers[0].is_fp8:
        return fp8.linears(x, [(layer.weight, layer.row_scales, layer.bias) for layer in layers])
    return [F.linear(x, layer.matrix(), layer.bias) for layer in layers]


def suits_hopper(x: Tensor, layers: list[Linear]) -> bool:
    """`x` has the tokens. A 4-bit weight is decoded into memory of its own, so only its sizes matter."""
    matrices = [matrix for layer in layers for matrix in (None if layer.is_nf4 else layer.weight, layer.a, layer.b)]
    widths = [len(layer.weight) for layer in layers]
    return not layers[0].is_fp8 and hopper.suits(x, [*matrices, *(layer.bias for layer in layers)], widths)


def term_of(layer: Linear, low: Tensor | None) -> Term | None:
    return None if low is None else Term(low, layer.b, layer.scale)


def project(x: Tensor, layer: Linear, low: Tensor | None, skip: Tensor | None) -> Tensor:
    """The matmul comes first: a small term that is added to the residual alone is rounded away."""
    if skip is None:
        return project_each(x, [layer], low)[0]
    term = term_of(layer, low)
    if term and suits_hopper(x, [layer]):
        return hopper.project(x, layer.matrix(), term, layer.bias, skip)
    return low_rank.expand(frozen(x, [layer])[0], term, None, skip, add=True)


def project_onto_term(x: Tensor, layer: Linear, term: Term | None) -> Tensor:
    if term is None:
        return F.linear(x, layer.matrix(), layer.bias)
    if suits_hopper(x, [layer]):
        return hopper.project(x, layer.matrix(), term, layer.bias, None)
    out = low_rank.expand(x.new_empty(len(x), len(layer.weight)), term, layer.bias, None)
    return out.addmm_(x, layer.matrix().T)


def project_each(x: Tensor, layers: list[Linear], low: Any) -> list[Tensor]:
    terms = list(map(term_of, layers, by_layer(low, layers, 1)))
    if layers[0].is_fp8:  # An FP8 matmul cannot accumulate.
        pairs = zip(frozen(x, layers), terms, strict=True)
        return [out if term is None else low_rank.expand(out, term, None, None, add=True) for out, term in pairs]
    return [project_onto_term(x, layer, term) for layer, term in zip(layers, terms, strict=True)]


def adapter_backward(d_out: Tensor, layer: Linear, low: Any, d_low: Any) -> Tensor | None:
    """Fill `d_low`, and return the gradient of `b`."""
    if low is None:
        return None
    d_low.addmm_(d_out, layer.b, beta=0, alpha=layer.scale)
    return torch.empty_like(layer.b).addmm_(d_out.T, low, beta=0, alpha=layer.scale)


def input_gradient(d_outs: Sequence[Tensor], layers: list[Linear], d_low: Any, stacked: Any) -> Tensor:
    """Of the input that the layers share, through their weights and their adapters."""
    if d_low is not None and has_dropout(layers):  # No matmul can add a term that has a mask.
        d_x = input_gradient(d_outs, layers, None, None)
        dropout.add_input_gradient(d_x, stacked, masks_of(layers), d_low)
        return d_x
    if layers[0].is_fp8:
        d_x = fp8.input_gradient(d_outs, [layer.weight for layer in layers], [layer.row_scales for layer in layers])
        return d_x if d_low is None else d_x.addmm_(d_low, stacked)
    is_a_sum = d_low is not None or len(layers) > 1
    if is_a_sum and len(layers) <= 3 and suits_hopper(d_outs[0], layers):
        return hopper.input_gradient(d_outs, [layer.matrix() for layer in layers], d_low, stacked)
    total = None if d_low is None else d_low @ stacked
    for d_out, layer in zip(d_outs, layers, strict=True):
        total = d_out @ layer.matrix() if total is None else total.addmm_(d_out, layer.matrix())
    assert total is not None
    return total


def through_layers(
    x: Any, d_outs: Sequence[Tensor], layers: list[Linear], d_low: Any, stacked: Any, needs_d_x: bool
) -> tuple[Any, list[Any]]:
    """The gradients of the layers' input and of each `a`. Without adapters, `x` is not read."""
    d_as = shrink_backward(x, layers, d_low)
    d_x = input_gradient(d_outs, layers, d_low, stacked) if needs_d_x else None
    return d_x, d_as


def through_norm(
    ctx: Any, x: Tensor, gain: Tensor, d_skip: Tensor, d_outs: Sequence[Tensor], layers: list[Linear], d_low: Any,
    stacked: Any,
) -> tuple[Tensor | None, list[Any]]:  # fmt: skip
    """The gradients of `x` and of each `a`, for layers that read the norm of `x`. That norm is redone, not kept."""
    if ctx.needs_input_grad[0]:
        normed = None if d_low is None else torch.empty_like(x)
        d_normed = input_gradient(d_outs, layers, d_low, stacked)
        d_x = pointwise.norm_backward(x, gain, ctx.eps, d_normed, d_skip.contiguous(), normed)
    else:
        d_x = None
        normed = pointwise.norm(x, gain, ctx.eps, x.dtype)
    return d_x, shrink_backward(normed, layers, d_low)
