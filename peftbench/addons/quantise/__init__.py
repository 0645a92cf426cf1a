"""QLoRA's frozen linear layers: NF4 in blocks of 64, by bitsandbytes' kernels, in a form that FSDP2 can shard.

No block crosses a row, so a rank quantises its own rows alone, and the values do not depend on the sharding.
"""

import functools
import importlib
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

importlib.import_module("bitsandbytes")  # It registers torch.ops.bitsandbytes.

BLOCK = 64


def encode(rows: Tensor) -> dict[str, Tensor]:
    """Codes, eight to a float32 since older FSDP2 takes no integers, and each block's largest magnitude.

    That is one of the weights, so their own dtype holds it exactly.
    """
    rows = F.pad(rows, (0, -rows.shape[1] % BLOCK)).contiguous()
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(rows, BLOCK, "nf4", torch.uint8)
    return {"codes": codes.view(len(rows), -1).view(torch.float32), "scales": scales.view(len(rows), -1).to(rows.dtype)}


def decode(codes: Tensor, scales: Tensor, width: int) -> Tensor:
    how = (BLOCK, "nf4", (len(scales), BLOCK * scales.shape[1]), scales.dtype)
    whole = torch.ops.bitsandbytes.dequantize_4bit(codes.view(torch.uint8).view(-1, 1), scales.flatten().float(), *how)
    return whole.view(how[2])[:, :width]


@torch.library.custom_op("peftbench::nf4_matmul", mutates_args=())
def nf4_matmul(x: Tensor, codes: Tensor, scales: Tensor, width: int, backward: bool) -> Tensor:
    """One operation, so that no compiler can keep the decoded weight for the backward pass."""
    weight = decode(codes, scales, width).to(x.dtype)
    return (x @ (weight if backward else weight.T)).contiguous()


def keep_for_backward(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.numbers = (inputs[3], not inputs[4])


nf4_matmul.register_fake(lambda x, codes, _, width, back: x.new_empty(*x.shape[:-1], width if back else len(codes)))
nf4_matmul.register_autograd(
    lambda ctx, d_out: (nf4_matmul(d_out, *ctx.saved_tensors, *ctx.numbers), *[None] * 4),
    setup_context=keep_for_backward,
)


@functools.cache
def teach_thunder() -> None:
    """Thunder's own rule for a custom op's gradient would lose the arguments that are numbers."""
    rules = importlib.import_module("thunder.core.transforms")
    op = importlib.import_module("thunder.torch.custom_op")._register_custom_op(nf4_matmul)
    rules.register_augmented_forward(op.id)(lambda x, *rest: rules.VJPDual(op(x, *rest), rest))
    rules.register_backward(op.id)(lambda *kept: (op(kept[4], *kept[:3], not kept[3]), None, None))


class Nf4Linear(nn.Module):
    """Takes the place of an nn.Linear or a Conv1D on the meta device."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = (layer.weight.T if self.transposed else layer.weight).shape
        blocks = -(-self.in_features // BLOCK)
        self.codes = nn.Parameter(layer.weight.new_empty(self.out_features, 8 * blocks, dtype=torch.float32), False)
        self.scales = nn.Parameter(layer.weight.new_empty(self.out_features, blocks), False)
        self.bias = layer.bias

    def to_nf4(self, whole: Any, rows: slice, device: torch.device) -> dict[str, Tensor]:
        """Those rows of `codes` and `scales`. `whole` is the float weight, or a lazy slice of its file."""
        if not range(self.out_features)[rows]:
            return {"codes": torch.empty(0, 1), "scales": torch.empty(0, 1)}
        return encode((whole[:, rows].T if self.transposed else whole[rows]).to(device, self.scales.dtype))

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
    head = set((model.get_output_embeddings() or nn.Identity()).modules())
    linears: list[Any] = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]
    return [m for m in linears if m not in head and not m.weight.requires_grad and owners[m.weight] == 1]


def convert(model: Any) -> None:
    """Replace those layers in a meta model that already has its adapters."""
    made = {layer: Nf4Linear(layer).train(layer.training) for layer in frozen_layers(model)}
    for parent in list(model.modules()):
        parent._modules.update({name: made[child] for name, child in parent._modules.items() if child in made})


def count(model: nn.Module) -> int:
    return sum(m.in_features * m.out_features for m in model.modules() if isinstance(m, Nf4Linear))


@torch.no_grad()
def round_weights(model: Any) -> None:
    """Give a float model the values that its 4-bit twin computes with."""
    layer: Any
    for layer in frozen_layers(model):
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        weight.copy_(decode(**encode(weight), width=weight.shape[1]))
