"""The fused kernels under checkpointing, with dropout, and on 4-bit weights."""

import copy
import functools
from unittest.mock import patch

import pytest
import torch
from peft_models import ALL_FUSED, DEVICE, batch, errors, lora_model, outcome
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")
from dropout_masks import RATE, mask_of, with_the_same_masks

from peftbench.addons import fused
from peftbench.addons.fused import functions, layers, masks, mlp, nf4
from peftbench.core.compat.peft import import_bitsandbytes_offline

WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 192}


@pytest.fixture
def quantise():
    import_bitsandbytes_offline()
    return pytest.importorskip("peftbench.addons.quantise")


def in_nf4(model, quantise):
    """A 4-bit twin. The model itself gets the same rounded values, as floats."""
    twin = copy.deepcopy(model)
    quantise.convert(twin)
    for path, layer in twin.named_modules():
        if isinstance(layer, quantise.Nf4Linear):
            for name, tensor in quantise.encode(model.get_submodule(path).weight.detach()).items():
                getattr(layer, name).data = tensor
    quantise.round_weights(model)
    return twin


def checkpointed(forward, reentrant):
    return lambda x, **inputs: checkpoint(functools.partial(forward, **inputs), x, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["down_proj"], ["q_proj"]])
def test_only_a_reentrant_checkpoint_redoes_the_down_projection(targets, reentrant):
    model = lora_model(lora={"target_modules": targets})
    wanted = outcome(copy.deepcopy(model), batch())
    model.enable_input_require_grads()
    fused.apply(model)
    for layer in model.get_base_model().model.layers:
        layer.forward = checkpointed(layer.forward, reentrant)
    with (
        patch.object(mlp, "frozen", wraps=mlp.frozen) as gate_and_up,
        patch.object(mlp, "project", wraps=mlp.project) as down,
    ):
        found = outcome(model, batch() | {"use_cache": False})
    assert max(errors(found, wanted).values()) < 1e-4
    assert (gate_and_up.call_count, down.call_count) == (4, 4 if reentrant else 2)  # For two blocks.


def test_the_released_mlp_function_gives_the_same_gradients():
    torch.manual_seed(0)

    def draw(*shape, trained=True):
        return torch.randn(shape, device=DEVICE, requires_grad=trained)

    shapes = [(24, 16), (24, 16), (16, 24)]
    parts = [layers.Linear(draw(rows, n, trained=False), None, draw(3, n), draw(rows, 3), 0.5) for rows, n in shapes]
    x, gain = draw(5, 16), draw(16, trained=False)
    inputs = [x, *(tensor for part in parts for tensor in (part.a, part.b))]
    outs = functions.Mlp.apply(x, gain, 1e-6, *layers.as_arguments(parts)), mlp.mlp(x, gain, 1e-6, parts)
    found, wanted = (dict(enumerate([out, *torch.autograd.grad(out.square().sum(), inputs)])) for out in outs)
    assert max(errors(found, wanted).values()) < 1e-5


@pytest.mark.parametrize("shape", [(3, 64), (70, 448)])
def test_nf4_is_decoded_to_the_very_values_of_bitsandbytes(shape, quantise):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    stored = quantise.encode(torch.randn(shape, device=DEVICE, dtype=dtype))
    wanted = quantise.decode(**stored, width=shape[1])
    assert torch.equal(nf4.decode(**stored), wanted)
    assert len((wanted / stored["scales"].repeat_interleave(64, 1)).float().round(decimals=1).unique()) >= 15


@pytest.mark.parametrize(
    ("family", "targets"), [("qwen2", "all-linear"), ("phi3", "all-linear"), ("llama", ["q_proj", "up_proj"])]
)
def test_4_bit_layers_are_folded_and_give_the_gradients_of_their_rounded_weights(family, targets, quantise):
    model = lora_model(family, {"target_modules": targets}, **WHOLE_BLOCKS)
    twin = in_nf4(model, quantise)
    assert fused.apply(twin) == ALL_FUSED
    called = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(type(module))):
        found = outcome(twin, batch())
    assert quantise.Nf4Linear not in called
    assert max(errors(found, outcome(model, batch())).values()) < 1e-4


def test_4_bit_rows_that_end_inside_a_block_take_the_slower_route_and_say_so(quantise):
    model = lora_model()
    twin = in_nf4(model, quantise)
    assert "no multiple of 64" in fused.apply(twin)[0]
    assert max(errors(outcome(twin, batch()), outcome(model, batch())).values()) < 1e-4


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen2", {"rank_pattern": {"k_proj": 17}}),
        ("phi3", {}),
        ("llama", {"target_modules": ["v_proj", "up_proj"]}),
        ("llama", {"target_modules": ["down_proj"]}),
    ],
)
def test_dropout_gives_stocks_gradients_for_the_same_masks(family, lora):
    inputs = batch(2, 37)
    found, stock = with_the_same_masks(lora_model(family, lora | {"lora_dropout": RATE}), inputs)
    assert max(errors(found, outcome(stock, inputs)).values()) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 64])
def test_dropout_in_bfloat16_is_within_twice_the_error_of_stock_bfloat16(rank):
    sizes = {"hidden_size": 512, "intermediate_size": 1416, "initializer_range": 0.04}
    model, inputs = lora_model("qwen2", {"r": rank, "lora_dropout": RATE}, **sizes).bfloat16(), batch(2, 1101)
    found, stock = with_the_same_masks(model, inputs)
    wanted = outcome(copy.deepcopy(stock).float(), inputs)
    allowed = errors(outcome(stock, inputs), wanted)
    for name, error in errors(found, wanted).items():
        assert error < (1e-3 if name == "loss" else 2 * allowed[name]), name


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_drop_at_the_rate_and_are_independent_across_rows_columns_and_seeds(rate):
    one, other = (mask_of(masks.Dropout(torch.tensor(seed, device=DEVICE), rate), 256, 512) for seed in (7, 8))
    noise = 4.5 / one.numel() ** 0.5  # In standard deviations.
    assert abs(1 - one.mean() - rate) < noise * (rate * (1 - rate)) ** 0.5
    neighbours = [one.roll(shift, dim) for dim in (0, 1) for shift in (1, 2, 3, 16, 64)]
    for neighbour in (other, *neighbours):
        assert torch.corrcoef(torch.stack([one.flatten(), neighbour.flatten()]))[0, 1].abs() < noise
    for dim in (0, 1):  # Sums spread as a binomial's do.
        assert one.sum(dim).var().item() == pytest.approx(one.shape[dim] * rate * (1 - rate), rel=0.35)


def test_masks_differ_between_passes_repeat_under_a_checkpoint_and_are_idle_in_evaluation():
    model = lora_model(lora={"lora_dropout": 0.3})
    inputs = batch() | {"use_cache": False}
    unmasked = outcome(copy.deepcopy(model).eval(), inputs)
    fused.apply(model)
    wanted = outcome(model, inputs)
    assert model(**inputs).loss != wanted["loss"]
    for layer in model.get_base_model().model.layers:
        layer.forward = checkpointed(layer.forward, reentrant=False)
    assert max(errors(outcome(model, inputs), wanted).values()) < 1e-5
    assert max(errors(outcome(model.eval(), inputs), unmasked).values()) < 1e-4
