"""Frozen linear layers in FP8. Each weight is quantised once, and only that copy is kept."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeGuard

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import compat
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


def require_scales(_layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a state is loaded. A float weight would be cast to FP8, and then multiplied by the old scales."""
    if f"{prefix}weight" in state and f"{prefix}weight{SCALE}" not in state:
        raise ValueError(f"{prefix}weight is in FP8, and the state has no scales. Load it before fp8.apply.")


class Fp8Linear(compat.FixedDtypeLinear):
    """Stands for the matrix `weight * weight_scale[:, None]`. Both are parameters, so FSDP2 shards them alike."""

    fixed_dtype_names = ("weight", "weight_scale")

    def __init__(self, like: nn.Linear) -> None:
        super().__init__(like.in_features, like.out_features, bias=False, device="meta")
        values, scales = matmuls.quantise_weight(like.weight.detach())
        self.weight = nn.Parameter(values, requires_grad=False)
        self.weight_scale = nn.Parameter(scales, requires_grad=False)
        self.bias = like.bias
        self.train(like.training)
        self.register_load_state_dict_pre_hook(require_scales)

    def forward(self, x: Tensor) -> Tensor:
        out = Product.apply(x.reshape(-1, self.in_features), self.weight, self.weight_scale, self.bias)
        return out.view(*x.shape[:-1], self.out_features)


def refuse_merging(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("The base weights are in FP8. Save the adapter, and load it on a fresh base model to merge it.")


def is_frozen_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    return type(layer) is nn.Linear and not any(weight.requires_grad for weight in layer.parameters())


def is_plain_lora(layer: nn.Module) -> bool:
    return type(layer) is lora.Linear and not layer.lora_variant


def frozen_layers(block: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Linear]]:
    """Each with its parent and its name there. Adapters are not among them, even frozen ones."""
    read_without_scales = compat.read_directly(block)
    for path, layer in block.named_modules():
        if not is_frozen_linear(layer) or re.search(r"lora_|modules_to_save", path):
            continue
        name_before_peft = path.removesuffix(".base_layer").rpartition(".")[2]
        if name_before_peft in read_without_scales:
            continue
        parent_path, _, name = path.rpartition(".")
        parent = block.get_submodule(parent_path)
        if name == "base_layer" and not is_plain_lora(parent):
            raise ValueError(f"{parent_path} has more than plain LoRA, which may read its weight without the scales")
        yield parent, name, layer


def apply(blocks: Iterable[nn.Module]) -> None:
    """Replace each frozen `nn.Linear` in these modules. Call it after peft, and before DDP or FSDP2.

    On the meta device, pass the weights through `quantised` when they are loaded.
    Raises ValueError, and changes nothing, if there is no such layer, or one's size or adapter does not suit.
    """
    if not isinstance(blocks, Iterable):
        raise TypeError("fp8.apply takes the blocks, such as model.get_base_model().model.layers, not the model.")
    layers = [placed for block in blocks for placed in frozen_layers(block)]
    if not layers:
        raise ValueError("The blocks have no frozen nn.Linear")
    for _, _, layer in layers:
        if layer.in_features % 16 or layer.out_features % 16:
            shape = f"{layer.out_features} x {layer.in_features}"
            raise ValueError(f"FP8 matmuls take multiples of 16, and a layer is {shape}")
    while layers:  # Each old weight is freed before the next is read.
        parent, name, layer = layers.pop()
        setattr(parent, name, Fp8Linear(layer))
        if name == "base_layer":
            compat.replace_merging(parent, refuse_merging)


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
            yield name, Rows(whole, part=0, device=device)
            yield name + SCALE, Rows(whole, part=1, device=device)
        else:
            yield name, whole


# Released names.
read_directly = compat.read_directly
source_of = compat.source_of
