"""The fused kernels on Qwen3.5, held to plain transformers + peft, and its delta rule to the recurrence itself."""

import copy
import itertools

import pytest
import torch
from peft_models import ALL_FUSED, DEVICE, batch, errors, lora_model, outcome
from reference import MIXTURES, QWEN3_5

pytest.importorskip("triton")
from peftbench.addons import fused
from peftbench.addons.fused import convolution, delta_gradients, delta_net, delta_scan
from peftbench.core.compat.linear_attention import without_optional_kernels

pytestmark = pytest.mark.filterwarnings("error:.*stock code")
ONE_LINEAR = {"layer_types": ["linear_attention"], "num_hidden_layers": 1, "linear_num_key_heads": 1}


@pytest.fixture(autouse=True)
def stock_is_plain_torch():
    with without_optional_kernels():
        yield


def model_of(family="qwen3_5_text", lora=None, **changes):
    """Random weights forget within a token or two, and would hide a wrong state. Trained ones remember for long."""
    model = lora_model(family, lora, **QWEN3_5 | changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-6, 0, len(weight)))
            if name.endswith("conv1d.weight"):
                weight.normal_(std=0.5)
    return model


def assert_like_stock(model, inputs):
    wanted = outcome(copy.deepcopy(model), inputs)
    changes = fused.apply(model)
    assert max(errors(outcome(model, inputs), wanted).values()) < 2e-4
    return changes


def test_qwen3_5_has_stocks_loss_and_gradients():
    model = model_of()
    assert fused.suits(model)
    assert assert_like_stock(model, batch(2, 37)) == ALL_FUSED


def test_the_linear_layers_are_called_where_they_cannot_be_folded():
    blocks, *_ = assert_like_stock(model_of(lora={"use_dora": True}), batch(1, 19))
    assert blocks.startswith("blocks 0-1: fused around the linear layers")


def test_qwen3_5s_mixture_has_stocks_loss_and_gradients():
    lora = {
        "target_modules": r".*\.(in_proj_.*|q_proj|(gate|up|down)_proj)",
        "target_parameters": ["experts.down_proj"],
    }
    model = model_of("qwen3_5_moe_text", lora, **MIXTURES["qwen3_5_moe_text"])
    assert fused.suits(model)
    assert "shared experts of blocks 0-1: fused" in assert_like_stock(model, batch(1, 19))


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("lora", [{}, {"lora_bias": True}])
def test_padding_writes_nothing_to_the_state(lora):
    inputs = batch(1, 20) | {"attention_mask": (torch.arange(20) % 9 > 2).long()[None].to(DEVICE), "use_cache": False}
    assert_like_stock(model_of(lora=lora, **ONE_LINEAR), inputs)


def test_packed_rows_with_a_cache_are_refused():
    model = model_of()
    fused.apply(model)
    with pytest.raises(ValueError, match="use_cache=False"):
        model(**batch(1, 6), cu_seq_lens_q=torch.tensor([0, 2, 6], dtype=torch.int32, device=DEVICE), use_cache=True)


def test_a_training_pass_fills_the_cache_and_the_next_goes_on_from_it():
    stock, model = model_of(), model_of()
    fused.apply(model)
    first, second = batch(1, 23)["input_ids"].split([19, 4], 1)
    logits = []
    for one in (stock, model):
        with torch.no_grad():
            output = one(input_ids=first, use_cache=True)
            name = "cache" if "cache" in output else "past_key_values"
            logits.append(one.eval()(input_ids=second, **{name: output[name]}).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("lora", "changes", "reason"),
    [
        ({"target_modules": ["q_proj"], "modules_to_save": ["conv1d"]}, {}, "convolution"),
        ({}, {"linear_key_head_dim": 136}, "heads wider than 128"),
    ],
)
def test_linear_attention_that_the_kernels_cannot_run_is_left_alone(lora, changes, reason):
    model = model_of(lora=lora, **changes)
    assert not fused.takes_linear_attention(model)
    first, second, *_ = fused.apply(model)
    assert (first.startswith("block 0: left alone"), reason in first, second) == (True, True, "block 1: fused")


def recurrence(x, log_decay, beta, taps, parts):
    """One document, token by token. `x` is length x channels."""
    channels = torch.nn.functional.conv1d(x.T, taps.T[:, None], padding=len(taps) - 1, groups=x.shape[1])
    channels = torch.nn.functional.silu(channels.T[: len(x)])
    query, key, value = (
        channels.narrow(1, part.start, part.heads * part.size).unflatten(1, (part.heads, -1)) for part in parts
    )
    query, key = (heads / (heads.square().sum(2, keepdim=True) + 1e-6).sqrt() for heads in (query, key))
    query, key = (heads.repeat_interleave(parts[2].heads // parts[0].heads, 1) for heads in (query, key))
    state = x.new_zeros(parts[2].heads, parts[1].size, parts[2].size)
    outs = []
    for q, k, v, decay, share in zip(query, key, value, log_decay.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        state = state + torch.einsum("hk,hv,h->hkv", k, v - torch.einsum("hk,hkv->hv", k, state), share)
        outs.append(torch.einsum("hk,hkv->hv", q, state) / parts[0].size ** 0.5)
    return torch.stack(outs)


def delta_rule_errors(rows, key_heads, heads, key, value, dtype):
    """`rows` has each row's documents' lengths."""
    torch.manual_seed(0)
    keys = key_heads * key
    parts = [
        convolution.Part(0, key_heads, key, key**-0.5),
        convolution.Part(keys, key_heads, key, 1.0),
        convolution.Part(2 * keys, heads, value, None),
    ]
    shape = (len(rows), sum(rows[0]))
    documents = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows]).int()
    x = torch.randn(*shape, 2 * keys + heads * value, device=DEVICE, dtype=dtype)
    log_decay = -torch.rand(*shape, heads, device=DEVICE) * torch.logspace(-3, 0.5, heads, device=DEVICE)
    given = [x, log_decay, torch.rand_like(log_decay)]
    taps = torch.randn(4, x.shape[2], device=DEVICE, dtype=dtype) / 2
    d_out = torch.randn(*shape, heads, value, device=DEVICE, dtype=dtype)

    def results(run, inputs):
        out = run(*(tensor.requires_grad_() for tensor in inputs))
        return dict(enumerate([out, *torch.autograd.grad(out, inputs, d_out.to(out.dtype))]))

    def by_document(*inputs):
        lengths = list(itertools.chain(*rows))
        pieces = zip(*(tensor.flatten(0, 1).split(lengths) for tensor in inputs), strict=True)
        return torch.cat([recurrence(*piece, taps.double(), parts) for piece in pieces]).view_as(d_out)

    wanted = results(by_document, [tensor.double() for tensor in given])
    found = results(lambda *inputs: delta_net.DeltaRule.apply(*inputs, taps, documents.to(DEVICE), parts)[0], given)
    return errors(found, wanted)


def test_documents_begin_anywhere_in_a_chunk_and_heads_span_several_tiles(monkeypatch):
    monkeypatch.setattr(delta_scan, "TILINGS", dict.fromkeys(delta_scan.TILINGS, (16, 4, 1)))
    monkeypatch.setitem(delta_gradients.TILINGS, "pairs", (16, 4, 1))
    monkeypatch.setitem(delta_gradients.TILINGS, "heads", (16, 16, 4, 1))
    assert max(delta_rule_errors([[16, 1, 2, 31], [3, 47]], 1, 2, 20, 24, torch.float32).values()) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(2, 4, 128, 128), (1, 3, 64, 128), (2, 2, 64, 64), (2, 4, 32, 32), (2, 4, 8, 16)])
def test_the_delta_rule_in_bfloat16_is_near_the_recurrence(sizes):
    assert max(delta_rule_errors([[64, 1, 2, 266], [333]], *sizes, torch.bfloat16).values()) < 0.015


@pytest.mark.gpu
def test_bfloat16_is_within_twice_the_error_of_stock_bfloat16():
    sizes = {"hidden_size": 1152, "intermediate_size": 1416, "initializer_range": 0.03, "head_dim": 256}
    model = model_of(lora={"r": 16}, **sizes, linear_key_head_dim=128, linear_value_head_dim=128).bfloat16()
    inputs = batch(4, 333)
    wanted = outcome(copy.deepcopy(model).float(), inputs)
    allowed = errors(outcome(copy.deepcopy(model), inputs), wanted)
    fused.apply(model)
    for name, error in errors(outcome(model, inputs), wanted).items():
        assert error < (2e-3 if name == "loss" else 2 * allowed[name]), name
