"""Frozen linear layers in FP8. Each weight is quantised once, and only that copy is kept."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from peft.tuners import lora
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.to(dtype)` leaves the values and their scales in their own dtypes."""

        def uncast(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_ours = tensor is self.weight or tensor is self.weight_scale
            return tensor.to(changed.device) if is_ours and changed.dtype != tensor.dtype else changed

        return super()._apply(uncast, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        if f"{prefix}weight" in state and f"{prefix}weight{SCALE}" not in state:
            raise ValueError(f"{prefix}weight is in FP8, and the state has no scales. Load it before fp8.apply.")
        super()._load_from_state_dict(state, prefix, *more)


def refuse_merging(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("The base weights are in FP8. Save the adapter, and load it on a fresh base model to merge it.")


def read_directly(block: nn.Module) -> set[str]:
    """The names of the layers whose weight the block's own code uses, and would use without its scales."""
    names = set()
    for kind in {kind for module in block.modules() for kind in type(module).__mro__}:
        if kind.__module__.partition(".")[0] not in ("torch", "peft"):
            with contextlib.suppress(OSError, TypeError):
                names |= set(re.findall(r"\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))", source_of(kind)))
    return names


@functools.cache
def source_of(kind: type) -> str:
    return inspect.getsource(kind)


def frozen_layers(block: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Linear]]:
    """Each with its parent and its name there. Adapters are not among them, even frozen ones."""
    spared = read_directly(block)
    for path, layer in block.named_modules():
        if type(layer) is not nn.Linear or any(weight.requires_grad for weight in layer.parameters()):
            continue
        above, _, name = path.rpartition(".")
        if re.search(r"lora_|modules_to_save", path) or path.removesuffix(".base_layer").rpartition(".")[2] in spared:
            continue
        parent = block.get_submodule(above)
        if name == "base_layer" and (type(parent) is not lora.Linear or parent.lora_variant):
            raise ValueError(f"{above} has more than plain LoRA, which may read its weight without the scales")
        yield parent, name, layer


def apply(blocks: Iterable[nn.Module]) -> None:
    """Replace each frozen `nn.Linear` in these modules. Call it after peft, and before DDP or FSDP2.

    On the meta device, pass the weights through `quantised` when they are loaded.
    Raises ValueError, and changes nothing, if there is no such layer, or one's size or adapter does not suit.
    """
    if not isinstance(blocks, Iterable):
        raise TypeError("fp8.apply takes the blocks, such as model.get_base_model().model.layers, not the model.")
    found = [one for block in blocks for one in frozen_layers(block)]
    if not found:
        raise ValueError("The blocks have no frozen nn.Linear")
    for _, _, layer in found:
        if layer.in_features % 16 or layer.out_features % 16:
            shape = f"{layer.out_features} x {layer.in_features}"
            raise ValueError(f"FP8 matmuls take multiples of 16, and a layer is {shape}")
    while found:  # Each old weight is freed before the next is read.
        parent, name, layer = found.pop()
        setattr(parent, name, Fp8Linear(layer))
        if name == "base_layer":
            vars(parent).update(merge=refuse_merging, unload_and_optionally_merge_module=refuse_merging)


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
