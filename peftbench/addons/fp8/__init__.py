"""Frozen linear layers in FP8. Each weight is quantised once, and only that copy is kept."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from . import matmuls

SCALE = "_scale"  # After a weight's name, it names its scales.


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return matmuls.linears(x, [(weight, scale, bias)])[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        weight, scale = ctx.saved_tensors
        return matmuls.input_gradient([d_out], [weight], [scale]), None, None, None


class Fp8Linear(nn.Linear):
    """Stands for the matrix `weight * weight_scale[:, None]`. Both are parameters, so FSDP2 shards them alike."""

    def __init__(self, like: nn.Linear) -> None:
        super().__init__(like.in_features, like.out_features, bias=False, device="meta")
        weight = like.weight.detach()
        self.weight, self.weight_scale = (nn.Parameter(part, False) for part in matmuls.quantise_weight(weight))
        self.bias = like.bias
        self.train(like.training)

    def forward(self, x: Tensor) -> Tensor:
        out = Product.apply(x.reshape(-1, self.in_features), self.weight, self.weight_scale, self.bias)
        return out.view(*x.shape[:-1], self.out_features)


def apply(blocks: Iterable[nn.Module]) -> None:
    """Replace each frozen `nn.Linear` in these modules. Call it after peft, and before DDP or FSDP2.

    On the meta device, pass the weights through `quantised` when they are loaded.
    Raises ValueError, and changes nothing, if there is no such layer or if one has a size that FP8 cannot take.
    """
    found = [
        (parent, name, layer)
        for block in blocks
        for parent in block.modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear and not any(weight.requires_grad for weight in layer.parameters())
    ]
    if not found:
        raise ValueError("The blocks have no frozen nn.Linear")
    for _, _, layer in found:
        if layer.in_features % 16 or layer.out_features % 16:
            shape = f"{layer.out_features} x {layer.in_features}"
            raise ValueError(f"FP8 matmuls take multiples of 16, and a layer is {shape}")
    while found:  # Each old weight is freed before the next is read.
        parent, name, layer = found.pop()
        setattr(parent, name, Fp8Linear(layer))


@dataclass(frozen=True)
class Rows:
    """A weight's values (part 0) or scales (part 1), made only from the rows that are asked for."""

    whole: Any
    part: int
    device: torch.device

    def __getitem__(self, rows: Any) -> Tensor:
        return matmuls.quantise_weight(self.whole[rows].to(self.device))[self.part]


def quantised(
    weights: Iterable[tuple[str, Any]], wanted: Container[str], device: torch.device
) -> Iterator[tuple[str, Any]]:
    """The same named weights, but as values and scales wherever the scales' name is `wanted`."""
    for name, whole in weights:
        if name + SCALE in wanted:
            yield name, Rows(whole, 0, device)
            yield name + SCALE, Rows(whole, 1, device)
        else:
            yield name, whole
