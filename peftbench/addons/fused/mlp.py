"""`x + down(activation(gate(norm(x)), up(norm(x))))`. Only `x` and the frozen parts of gate and up are kept.

It is two autograd functions, of which only the first saves anything. A checkpoint stops its second forward pass at the
last tensor that is saved, so it redoes neither SwiGLU nor the down projection, which the backward pass does not read.

Up to `MAX_RANK`, the adapters' terms are made inside SwiGLU's kernels. Above it they are matmuls of their own, and gate
and up are kept with their terms added. So they are on Hopper, where SwiGLU is in the epilogues of the frozen matmuls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import hopper, low_rank, pointwise
from .activation import SWIGLU, Activation
from .layers import (
    Linear,
    as_arguments,
    from_arguments,
    frozen,
    has_dropout,
    layer_gradients,
    project,
    project_each,
    restore,
    save,
    shrink,
    suits_hopper,
    through_layers,
    through_norm,
)
from .low_rank import MAX_RANK
from .mlp_gradients import (
    gate_and_up_terms,
    halves,
    hopper_adapters,
    in_an_epilogue,
    with_terms_apart,
    with_terms_inside,
)
from .norms import AddNorm


@dataclass(frozen=True)
class FirstHalf:
    """What `gate_and_up` makes. Autograd does not look inside."""

    stacked: Any  # These two are what `shrink` returns.
    low: Any
    outs: list[Tensor]
    way_back: Callable[..., list[Any]]  # Through SwiGLU. It depends on whether `outs` include the terms.
    activated: tuple[Tensor, Tensor | None] | None = None  # From an epilogue: down's input and any thin product.

    def for_backward(self) -> list[Any]:
        return [self.stacked, self.low, *self.outs]


def mlp(
    x: Tensor, gain: Tensor, eps: float, layers: list[Linear], activation: Activation = SWIGLU,
    output_norm: tuple[Tensor, float] | None = None,
) -> Tensor:  # fmt: skip
    """`layers` are gate and up, or the one layer that is both, and then down. An `output_norm` follows down."""
    if output_norm is not None:
        return AddNorm.apply(*skip_and_mlp(x, gain, eps, layers, activation), *output_norm)
    skip, promise, first_half = GateAndUp.apply(x, gain, eps, activation, *as_arguments(layers))
    return SwiGluAndDown.apply(skip, promise, layers[-1].b, first_half, layers, activation)


def skip_and_mlp(
    x: Tensor, gain: Tensor | None, eps: float, layers: list[Linear], activation: Activation
) -> tuple[Tensor, Tensor]:
    """`x` again, and down's output without the residual. With no `gain` there is no norm, and the first has no use."""
    skip, promise, first_half = GateAndUp.apply(x, gain, eps, activation, *as_arguments(layers))
    return skip, SwiGluAndDown.apply(None, promise, layers[-1].b, first_half, layers, activation)


def mlp_around_linears(x: Tensor, modules: list[Any], activation: Activation) -> Tensor:
    """Where the linear layers must be called. It has neither norm nor residual, and `x` may have any shape."""
    *gate_up, down = modules
    hidden = Gated.apply(activation, *(layer(x).flatten(0, -2) for layer in gate_up))
    return down(hidden.view(*x.shape[:-1], -1))


def has_high_rank(layers: list[Linear]) -> bool:
    return any(layer.a is not None and len(layer.a) > MAX_RANK for layer in layers)


def takes_epilogues(x: Tensor, all_layers: list[Linear], activation: Activation) -> bool:
    """Down is the last of the layers."""
    if not suits_hopper(x, all_layers):
        return False
    *layers, _ = all_layers
    ranks = {0 if layer.a is None else len(layer.a) for layer in all_layers}
    are_alike = len(ranks) == 1 and layers[0].scale == layers[-1].scale
    is_plain = activation.limit is None and not activation.shift and all(layer.bias is None for layer in layers)
    masks_suit = max(ranks) <= hopper.MAX_RANK or not has_dropout(all_layers)
    return are_alike and is_plain and masks_suit


def gate_and_up(
    x: Tensor, gain: Tensor | None, eps: float, all_layers: list[Linear], activation: Activation
) -> FirstHalf:
    *layers, down = all_layers
    normed = x if gain is None else pointwise.norm(x, gain, eps, x.dtype)
    stacked, low = shrink(normed, layers)
    if not takes_epilogues(x, all_layers, activation):
        if has_high_rank(all_layers):
            return FirstHalf(stacked, low, project_each(normed, layers, low), with_terms_apart)
        return FirstHalf(stacked, low, frozen(normed, layers), with_terms_inside)
    outs = [x.new_empty(len(x), len(layer.weight)) for layer in layers]
    weights = halves([layer.matrix() for layer in layers], 0)
    adapters = hopper_adapters(layers, low, down)
    activated = hopper.gate_and_up(normed.contiguous(), weights, halves(outs, 1), adapters, activation)
    return FirstHalf(stacked, low, outs, in_an_epilogue, activated)


def activate(first_half: FirstHalf, all_layers: list[Linear], activation: Activation) -> tuple[Tensor, Any]:
    """Down's input, and its thin product."""
    *layers, down = all_layers
    if first_half.activated:
        hidden, down_low = first_half.activated
        return hidden, shrink(hidden, [down])[1] if down_low is None else down_low
    gate, up = halves(first_half.outs, 1)
    if has_high_rank(all_layers):
        hidden, _ = low_rank.swiglu(gate, up, activation=activation)
        return hidden, shrink(hidden, [down])[1]
    gate_term, up_term = gate_and_up_terms(layers, first_half.low)
    return low_rank.swiglu(gate, up, gate_term, up_term, down.a, down.dropout, activation)


def through_mlp(ctx: Any, kept: list[Any], all_layers: list[Linear], d_skip: Tensor, d_out: Tensor) -> tuple[Any, ...]:
    """The gradients of the arguments of `GateAndUp`."""
    x, gain, stacked, low, *outs = kept
    *layers, down = all_layers
    d_down_low = None
    if down.a is not None:
        d_down_low = d_out.new_empty(len(d_out), len(down.a)).addmm_(d_out, down.b, beta=0, alpha=down.scale)
    d_outs = [torch.empty_like(out) for out in outs]
    d_low, d_down_a, *d_bs = ctx.way_back(outs, d_outs, layers, low, down, d_out, d_down_low, ctx.activation)
    if gain is None:
        d_x, d_as = through_layers(x, d_outs, layers, d_low, stacked, ctx.needs_input_grad[0])
    else:
        d_x, d_as = through_norm(ctx, x, gain, d_skip, d_outs, layers, d_low, stacked)
    return d_x, None, None, None, *layer_gradients([*d_as, d_down_a], [*d_bs, None])


class GateAndUp(torch.autograd.Function):
    """Returns `x` twice, and the `FirstHalf`.

    The first is the residual. The second stands for down's output: its gradient gives all but that of down's `b`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, eps: float, activation: Activation, *arguments: Any) -> Any:
        layers = from_arguments(arguments)
        first_half = gate_and_up(x, gain, eps, layers, activation)
        ctx.eps = eps
        ctx.activation = activation
        ctx.way_back = first_half.way_back
        save(ctx, (x, gain, *first_half.for_backward()), layers)
        ctx.set_materialize_grads(False)
        return x.view_as(x), x.view_as(x), first_half

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_skip: Tensor, d_out: Tensor, *_: None) -> tuple[Any, ...]:
        return through_mlp(ctx, *restore(ctx), d_skip, d_out)


class SwiGluAndDown(torch.autograd.Function):
    """The rest of the forward pass, from the results of `GateAndUp`. It hands its gradient on to that."""

    @staticmethod
    def forward(
        ctx: Any, skip: Tensor | None, _promise: Tensor, _down_b: Any, first_half: FirstHalf,
        all_layers: list[Linear], activation: Activation,
    ) -> Tensor:  # fmt: skip
        down = all_layers[-1]
        hidden, down_low = activate(first_half, all_layers, activation)
        ctx.down_low = down_low  # Not saved, or a checkpoint would come this far for it. It has only `rank` columns.
        ctx.down_scale = down.scale
        return project(hidden, down, down_low, skip)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        d_b = None
        if ctx.down_low is not None:
            d_b = d_out.new_empty(d_out.shape[1], ctx.down_low.shape[1])
            d_b.addmm_(d_out.T, ctx.down_low, beta=0, alpha=ctx.down_scale)
        d_skip = d_out if ctx.needs_input_grad[0] else None
        return d_skip, d_out, d_b, None, None, None


class Gated(torch.autograd.Function):
    """`activation(gate, up)`, from two matrices or from the halves of one."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, *outs: Tensor) -> Tensor:
        outs = tuple(out.contiguous() for out in outs)
        ctx.activation = activation
        ctx.save_for_backward(*outs)
        gate, up = halves(outs, 1)
        return low_rank.swiglu(gate, up, activation=activation)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Any, ...]:
        outs = ctx.saved_tensors
        d_outs = tuple(torch.empty_like(out) for out in outs)
        gate, up = halves(outs, 1)
        d_gate, d_up = halves(d_outs, 1)
        low_rank.swiglu_backward(gate, up, d_gate, d_up, d_hidden.contiguous(), activation=ctx.activation)
        return None, *d_outs
