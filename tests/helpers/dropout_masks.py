"""The masks that the fused kernels draw, and a stock model that drops the same elements."""

import copy
from unittest.mock import patch

import torch
from peft_models import ALL_FUSED, DEVICE, outcome

from peftbench.addons import fused
from peftbench.addons.fused import block, dropout, reading

RATE = 0.3


def mask_of(dropping, rows, width):
    """With ones for `a` and for the gradient, the input's gradient is the mask."""
    d_x = torch.zeros(rows, width, device=DEVICE)
    a, d_low = torch.ones(1, width, device=DEVICE), torch.ones(rows, 1, device=DEVICE)
    dropout.add_input_gradient(d_x, a, [(1, dropping)], d_low)
    return d_x


def multiplying_by_mask(dropping):
    return lambda x: x * mask_of(dropping, x[..., 0].numel(), x.shape[-1]).view_as(x).to(x.dtype) / (1 - RATE)


def with_the_same_masks(model, inputs):
    """The fused model's outcome, and the stock model that has its masks."""
    stock, drawn, with_seeds = copy.deepcopy(model), [], reading.with_seeds
    assert fused.apply(model) == ALL_FUSED
    with patch.object(reading, "with_seeds", lambda *given: drawn.append(with_seeds(*given)) or drawn[-1]):
        found = outcome(model, inputs)
    for layer, seeded in zip(stock.get_base_model().model.layers, drawn, strict=True):
        for module, linear in zip(block.find_parts(layer).linears(), seeded, strict=True):
            if linear.dropout:
                module.lora_dropout["default"].forward = multiplying_by_mask(linear.dropout)
    return found, stock
