"""The parts of a block as autograd functions. The MLP's are in mlp.py."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import low_rank, pointwise
from .layers import (
    Linear,
    adapter_backward,
    as_arguments,  # noqa: F401
    by_layer,
    from_arguments,
    frozen,  # noqa: F401
    input_gradient,
    layer_gradients,
    project,
    project_each,
    restore,
    save,
    shrink,
    term_of,  # noqa: F401
    through_dropout,
    through_norm,
)
from .mlp import GateAndUp, SwiGluAndDown, gate_and_up_terms, halves  # noqa: F401


class NormAndProject(torch.autograd.Function):
    """`x` again, then each layer applied to its norm. The residual's gradient comes back through the first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, *arguments: Any) -> tuple[Tensor, ...]:
        layers = from_arguments(arguments)
        normed = pointwise.norm(x, gain, eps)
        stacked, low = shrink(normed, layers)
        ctx.eps = eps
        save(ctx, (x, gain, stacked, low), layers)
        return x.view_as(x), *project_each(normed, layers, low)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_skip: Tensor, *d_outs: Tensor) -> tuple[Any, ...]:
        (x, gain, stacked, low), layers = restore(ctx)
        d_low = None if low is None else torch.empty_like(low)
        d_bs = list(map(adapter_backward, d_outs, layers, by_layer(low, layers, 1), by_layer(d_low, layers, 1)))
        d_x, d_as = through_norm(ctx, x, gain, d_skip, d_outs, layers, d_low, stacked)
        return d_x, None, None, *layer_gradients(d_as, d_bs)


class ProjectAndAdd(torch.autograd.Function):
    """`skip + layer(x)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, skip: Tensor, *arguments: Any) -> Tensor:
        layers = from_arguments(arguments)
        _, low = shrink(x, layers)
        save(ctx, (None if low is None else x, low), layers)
        return project(x, layers[0], low, skip)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        (x, low), layers = restore(ctx)
        d_low = None if low is None else torch.empty_like(low)
        d_b = adapter_backward(d_out, layers[0], low, d_low)
        if d_low is not None and layers[0].dropout:
            d_x, [d_a] = through_dropout(x, [d_out], layers, d_low, ctx.needs_input_grad[0])
        else:
            d_a = None if d_low is None else d_low.T @ x
            d_x = input_gradient([d_out], layers, d_low, layers[0].a) if ctx.needs_input_grad[0] else None
        return d_x, d_out, *layer_gradients([d_a], [d_b])


class Norm(torch.autograd.Function):
    """An RMS norm with a frozen gain, over the last dimension of any shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        rows = x.contiguous().view(-1, x.shape[-1])
        ctx.eps = eps
        ctx.save_for_backward(rows, gain)
        return pointwise.norm(rows, gain, eps).view(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        rows, gain = ctx.saved_tensors
        return pointwise.norm_backward(rows, gain, ctx.eps, d_out.contiguous()).view(d_out.shape), None, None


class Rotate(torch.autograd.Function):
    """The rotary embedding of a tensor that is rows x length x heads x head size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return pointwise.rotate(x, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        cos, sin = ctx.saved_tensors
        return pointwise.rotate(d_out, cos, sin, backward=True), None, None


class SwiGlu(torch.autograd.Function):
    """`silu(gate) * up`, from two matrices or from the halves of one."""

    @staticmethod
    def forward(ctx: Any, *outs: Tensor) -> Tensor:
        outs = tuple(out.contiguous() for out in outs)
        ctx.save_for_backward(*outs)
        return low_rank.swiglu(*halves(outs, 1))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Any, ...]:
        outs = ctx.saved_tensors
        d_outs = tuple(torch.empty_like(out) for out in outs)
        gate, up = halves(outs, 1)
        d_gate, d_up = halves(d_outs, 1)
        low_rank.swiglu_backward(gate, up, d_gate, d_up, d_hidden.contiguous())
        return d_outs


# Released names. The imports above that this module does not use are released names too.


class Mlp(torch.autograd.Function):
    """`mlp.mlp` as one function, which a checkpoint redoes whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, *arguments: Any) -> Tensor:
        _, low, *outs = GateAndUp.forward(ctx, x, gain, eps, *arguments)
        layers = from_arguments(arguments)
        return SwiGluAndDown.forward(ctx, x, layers[-1].b, low, outs, layers)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        _, d_down_b, *_ = SwiGluAndDown.backward(ctx, d_out)
        gradients = list(GateAndUp.backward(ctx, d_out))
        gradients[Linear._fields.index("b") - len(Linear._fields)] = d_down_b  # Down is the last layer.
        return tuple(gradients)
