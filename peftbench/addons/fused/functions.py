"""The parts of a block as autograd functions. The MLP's are in mlp.py, and the norms' in norms.py."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import pointwise
from .activation import SWIGLU
from .layers import (
    Linear,
    adapter_backward,
    as_arguments,  # noqa: F401
    by_layer,
    from_arguments,
    frozen,  # noqa: F401
    input_gradient,  # noqa: F401
    layer_gradients,
    project,
    project_each,
    restore,
    save,
    shrink,
    term_of,  # noqa: F401
    through_layers,
    through_norm,
)
from .mlp import GateAndUp, Gated, SwiGluAndDown
from .mlp_gradients import gate_and_up_terms, halves  # noqa: F401
from .norms import Norm  # noqa: F401


class NormAndProject(torch.autograd.Function):
    """`x` again, then each layer applied to its norm. The residual's gradient comes back through the first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, *arguments: Any) -> tuple[Tensor, ...]:
        layers = from_arguments(arguments)
        normed = pointwise.norm(x, gain, eps, x.dtype)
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
    """`skip + layer(x)`. `skip` may be None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, skip: Tensor | None, *arguments: Any) -> Tensor:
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
        d_x, [d_a] = through_layers(x, [d_out], layers, d_low, layers[0].a, ctx.needs_input_grad[0])
        d_skip = d_out if ctx.needs_input_grad[1] else None
        return d_x, d_skip, *layer_gradients([d_a], [d_b])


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


# Released names. The imports above that this module does not use are released names too.


class SwiGlu(torch.autograd.Function):
    """`Gated` with Llama's activation."""

    @staticmethod
    def forward(ctx: Any, *outs: Tensor) -> Tensor:
        return Gated.forward(ctx, SWIGLU, *outs)

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Any, ...]:
        return Gated.backward(ctx, d_hidden)[1:]


class Mlp(torch.autograd.Function):
    """`mlp.mlp` as one function, which a checkpoint redoes whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, *arguments: Any) -> Tensor:
        _, _, first_half = GateAndUp.forward(ctx, x, gain, eps, SWIGLU, *arguments)
        layers = from_arguments(arguments)
        return SwiGluAndDown.forward(ctx, x, x, layers[-1].b, first_half, layers, SWIGLU)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        _, _, d_down_b, *_ = SwiGluAndDown.backward(ctx, d_out)
        d_x, _, _, _, *of_layers = GateAndUp.backward(ctx, d_out, d_out)
        of_layers[Linear._fields.index("b") - len(Linear._fields)] = d_down_b  # Down is the last layer.
        return d_x, None, None, *of_layers
