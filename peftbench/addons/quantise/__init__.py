"""QLoRA's frozen linear layers: NF4 in blocks of 64, by bitsandbytes' kernels, in a form that FSDP2 can shard.

No block crosses a row, so a rank quantises its own rows alone, and the values do not depend on the sharding.
"""

import functools
import importlib
import math
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..compat import thunder_symbol

importlib.import_module("bitsandbytes")  # It registers torch.ops.bitsandbytes.

BLOCK = 64
CODES_PER_FLOAT = 8


def encode(rows: Tensor) -> dict[str, Tensor]:
    """Codes, eight to a float32 since older FSDP2 takes no integers, and each block's largest magnitude.

    That is one of the weights, so their own dtype holds it exactly.
    """
    rows = F.pad(rows, (0, -rows.shape[1] % BLOCK)).contiguous()
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(rows, BLOCK, "nf4", torch.uint8)
    return {
        "codes": codes.view(len(rows), -1).view(torch.float32),
        "scales": scales.view(len(rows), -1).to(rows.dtype),
    }


def decode(codes: Tensor, scales: Tensor, width: int) -> Tensor:
    """The rows that `encode` took, rounded. `width` is theirs, before they were padded to whole blocks."""
    padded_shape = (len(scales), BLOCK * scales.shape[1])
    packed = codes.view(torch.uint8).view(-1, 1)
    absmax = scales.flatten().float()
    padded = torch.ops.bitsandbytes.dequantize_4bit(packed, absmax, BLOCK, "nf4", padded_shape, scales.dtype)
    return padded.view(padded_shape)[:, :width]


@torch.library.custom_op("peftbench::nf4_matmul", mutates_args=())
def nf4_matmul(x: Tensor, codes: Tensor, scales: Tensor, width: int, backward: bool) -> Tensor:
    """One operation, so that no compiler can keep the decoded weight for the backward pass."""
    weight = decode(codes, scales, width).to(x.dtype)
    return (x @ (weight if backward else weight.T)).contiguous()


@nf4_matmul.register_fake
def nf4_matmul_shape(x: Tensor, codes: Tensor, scales: Tensor, width: int, backward: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], width if backward else len(codes))


def keep_for_backward(ctx: Any, inputs: Any, output: Any) -> None:
    _x, codes, scales, width, backward = inputs
    ctx.save_for_backward(codes, scales)
    ctx.width = width
    ctx.was_backward = backward


def nf4_matmul_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    """The input's gradient is the same product, with the weight the other way round."""
    codes, scales = ctx.saved_tensors
    d_x = nf4_matmul(d_out, codes, scales, ctx.width, not ctx.was_backward)
    return d_x, None, None, None, None


nf4_matmul.register_autograd(nf4_matmul_backward, setup_context=keep_for_backward)


@functools.cache
def teach_thunder() -> None:
    """Thunder's own rule for a custom op's gradient would lose the arguments that are numbers."""
    rules = importlib.import_module("thunder.core.transforms")
    matmul = thunder_symbol(nf4_matmul)

    @rules.register_augmented_forward(matmul.id)
    def forward_rule(x: Any, codes: Any, scales: Any, width: int, backward: bool) -> Any:
        saved = (codes, scales, width, backward)
        return rules.VJPDual(matmul(x, *saved), saved)

    @rules.register_backward(matmul.id)
    def backward_rule(codes: Any, scales: Any, width: int, was_backward: bool, d_out: Any) -> tuple[Any, ...]:
        return matmul(d_out, codes, scales, width, not was_backward), None, None  # One for each tensor.


def linear_weight(layer: Any) -> Tensor:
    """With a row for each output, as an nn.Linear has it. A Conv1D keeps the transpose."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


class Nf4Linear(nn.Module):
    """Takes the place of an nn.Linear or a Conv1D on the meta device."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = linear_weight(layer).shape
        blocks = math.ceil(self.in_features / BLOCK)
        codes = layer.weight.new_empty(self.out_features, blocks * BLOCK // CODES_PER_FLOAT, dtype=torch.float32)
        scales = layer.weight.new_empty(self.out_features, blocks)
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.bias = layer.bias

    def to_nf4(self, whole: Any, rows: slice, device: torch.device) -> dict[str, Tensor]:
        """Those rows of `codes` and `scales`. `whole` is the float weight, or a lazy slice of its file."""
        has_rows = bool(range(self.out_features)[rows])  # A lazy slice of a file cannot be empty.
        if not has_rows:
            return {"codes": torch.empty(0, 1), "scales": torch.empty(0, 1)}
        weight = whole[:, rows].T if self.transposed else whole[rows]
        return encode(weight.to(device, self.scales.dtype))

    @property
    def weight(self) -> Tensor:
        """Decoded anew each time, for a model whose code reads it."""
        weight = decode(self.codes, self.scales, self.in_features)
        return weight.T if self.transposed else weight

    def forward(self, x: Tensor) -> Tensor:
        out = torch.ops.peftbench.nf4_matmul(x, self.codes, self.scales, self.in_features, False)
        return out if self.bias is None else out + self.bias


def frozen_layers(model: Any) -> list[nn.Module]:
    """The plain linear layers of the base model, less the head and any other whose weight is tied."""
    owners = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    head = model.get_output_embeddings()
    in_head = set() if head is None else set(head.modules())
    linears: list[Any] = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]
    frozen = [layer for layer in linears if not layer.weight.requires_grad]
    return [layer for layer in frozen if layer not in in_head and owners[layer.weight] == 1]


def convert(model: Any) -> None:
    """Replace those layers in a meta model that already has its adapters."""
    replacements = {layer: Nf4Linear(layer).train(layer.training) for layer in frozen_layers(model)}
    for path, layer in list(model.named_modules(remove_duplicate=False)):  # A shared layer has several paths.
        if layer in replacements:
            model.set_submodule(path, replacements[layer])


def count(model: nn.Module) -> int:
    """How many weights are in NF4."""
    return sum(layer.in_features * layer.out_features for layer in model.modules() if isinstance(layer, Nf4Linear))


@torch.no_grad()
def round_weights(model: Any) -> None:
    """Give a float model the values that its 4-bit twin computes with."""
    for layer in frozen_layers(model):
        weight = linear_weight(layer)
        weight.copy_(decode(**encode(weight), width=weight.shape[1]))
