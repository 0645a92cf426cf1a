"""Ranks above those that the kernels take in one piece, modules that are trained whole, and the MLP in tiles."""

import copy
import functools
from unittest.mock import patch

import pytest
import torch
from peft_models import DEVICE, batch, errors, lora_model, outcome
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")
from dropout_masks import mask_of

from peftbench.addons import fused
from peftbench.addons.fused import dropout, head, layers, masks, mlp_tiles

pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen2", {"r": 65}),
        ("phi3", {"r": 130}),
        ("llama", {"r": 80, "target_modules": ["gate_proj"]}),
        ("llama", {"r": 4, "rank_pattern": {"down_proj": 70}}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens"]}),
    ],
)
def test_they_take_the_fastest_route_and_give_pefts_gradients(family, lora, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_TOKENS", 16)
    model = lora_model(family, lora, num_hidden_layers=1)
    wanted = outcome(copy.deepcopy(model), batch())
    assert fused.suits(model)
    fused.apply(model)
    assert max(errors(outcome(model, batch()), wanted).values()) < 1e-4


@pytest.mark.parametrize(
    ("rows", "width", "ranks", "rates"),
    [
        (9, 40, [150], [0.5]),
        (45, 1100, [5, 5, 5, 5], [0.5] * 4),
        (530, 24, [16, 16, 3, 70], [0.5, 0.2, 0.2, 0.2]),
    ],
)
def test_adapters_that_share_a_pass_each_see_one_dropout_mask_in_all_three_products(
    rows, width, ranks, rates, monkeypatch
):
    monkeypatch.setattr(dropout, "TUNED_ROWS", 40)
    torch.manual_seed(0)
    shapes = [(rows, width), (rows, width), (sum(ranks), width), (rows, sum(ranks))]
    x, before, stacked, d_low = (torch.randn(shape, device=DEVICE) for shape in shapes)
    drops = list(map(masks.Dropout, torch.arange(len(rates), device=DEVICE), rates))
    adapters = list(zip(ranks, drops, strict=True))
    d_x = before.clone()
    dropout.add_input_gradient(d_x, stacked, adapters, d_low)
    found = dropout.shrink(x, stacked, adapters), d_x, dropout.shrink_backward(x, adapters, d_low)

    inputs = x.clone().requires_grad_(), stacked.clone().requires_grad_()
    own = zip(inputs[1].split(ranks), drops, strict=True)
    low = torch.cat([(inputs[0] * mask_of(drop, rows, width)) @ a.T for a, drop in own], 1)
    terms, d_stacked = torch.autograd.grad(low, inputs, d_low)
    torch.testing.assert_close(found, (low, before + terms, d_stacked), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("targets", ["all-linear", ["up_proj"]])
def test_under_a_checkpoint_tiles_give_pefts_gradients_and_make_gate_and_up_only_twice(targets, monkeypatch):
    model = lora_model(lora={"target_modules": targets}, num_hidden_layers=1)
    inputs = batch(1, 23) | {"use_cache": False}
    wanted = outcome(copy.deepcopy(model), inputs)
    fused.apply(model)
    [block] = model.get_base_model().model.layers
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    monkeypatch.setattr(mlp_tiles, "TILE_TOKENS", 16)
    with patch.object(mlp_tiles, "gate_and_up", wraps=mlp_tiles.gate_and_up) as made:
        assert max(errors(outcome(model, inputs), wanted).values()) < 1e-4
    assert sorted(len(call.args[0]) for call in made.call_args_list) == [7, 7, 16, 16]


def test_equal_tiles_get_unequal_dropout_masks(monkeypatch):
    torch.manual_seed(0)
    draw = functools.partial(torch.randn, device=DEVICE)
    drop = masks.Dropout(torch.tensor(5, device=DEVICE), 0.5)
    parts = [layers.Linear(draw(16, 16), None, draw(2, 16), draw(16, 2), 1.0, None, drop) for _ in range(3)]
    monkeypatch.setattr(mlp_tiles, "TILE_TOKENS", 4)
    first, second = mlp_tiles.mlp(draw(4, 16).repeat(2, 1), draw(16), 1e-6, parts, fused.activation.SWIGLU).split(4)
    assert (first - second).norm() > 0.1 * first.norm()
