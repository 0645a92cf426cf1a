"""The FLOPs of experts, linear attention and uneven heads, against torch's count of a plain implementation."""

import functools
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import built, options_for
from reference import GEMMA4, MIXTURES, QWEN3_5, small_config
from torch.utils.flop_counter import FlopCounterMode

from peftbench.core.model.build import build_meta_model
from peftbench.core.model.flops import count_flops

LENGTH = 32


def thin_experts(wrapper, hidden, chosen, shares):
    """LoRA on experts as it is defined: each expert's own A and B multiply the tokens that it gets."""
    experts = wrapper.get_base_layer()
    adapters = {layer.parameter_name: layer for layer in (wrapper, wrapper.base_layer)}

    def project(name, expert, rows):
        layer = adapters[name]
        a = layer.lora_A["default"].weight.unflatten(0, (layer.num_experts, -1))[expert]
        b = layer.lora_B["default"].weight.unflatten(1, (-1, layer.num_experts))[..., expert]
        weight = getattr(experts, name)[expert]
        bias = getattr(experts, f"{name}_bias")[expert] if experts.has_bias else 0
        frozen = rows @ (weight if experts.is_transposed else weight.T)
        return frozen + bias + rows @ a.T @ b.T * layer.scaling["default"]

    out = torch.zeros_like(hidden)
    for expert in range(wrapper.num_experts):
        tokens, slots = torch.where(chosen == expert)
        inner = experts._apply_gate(project("gate_up_proj", expert, hidden[tokens]))
        out = out.index_add(0, tokens, project("down_proj", expert, inner) * shares[tokens, slots, None])
    return out


def delta_rule(query, key, value, g, beta, **_):
    """The gated delta rule as it is defined, a token at a time."""
    groups = value.shape[2] // key.shape[2]
    query, key = (F.normalize(part, dim=-1).repeat_interleave(groups, 2) for part in (query, key))
    state = key.new_zeros(len(key), key.shape[2], key.shape[3], value.shape[3])
    outs = []
    for q, k, v, decay, rate in zip(*(part.unbind(1) for part in (query, key, value, g, beta)), strict=True):
        state = state * decay.exp()[..., None, None]
        error = v[..., None, :] - k[..., None, :] @ state
        state = state + k[..., None] @ (error * rate[..., None, None])
        outs.append((q[..., None, :] @ state).squeeze(-2))
    return torch.stack(outs, 1) * key.shape[3] ** -0.5, None


def convolve(hidden, weight, *_, **__):
    """As products, since torch's counter overlooks a convolution's groups in the backward pass."""
    width = weight.shape[1]
    spans = F.pad(hidden, (width - 1, 0)).unfold(2, width, 1)
    return F.silu(spans @ weight[..., None]).squeeze(-1)


def use_definitions(model, monkeypatch):
    for path, module in model.named_modules():
        if path.endswith(".experts") and hasattr(module, "lora_A"):
            module.forward = functools.partial(thin_experts, module)
        if path.endswith(".linear_attn"):
            code = sys.modules[type(module).__module__]
            monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", delta_rule)
            monkeypatch.setattr(code, "causal_conv1d_fn", convolve)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("family", "changes", "targets"),
    [
        ("qwen3_moe", MIXTURES["qwen3_moe"], "dense-linear,experts"),
        ("gpt_oss", MIXTURES["gpt_oss"], "q_proj,experts"),
        ("gemma4_text", MIXTURES["gemma4_text"], "dense-linear,experts"),
        ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}, "all-linear"),
        ("qwen3_5_text", QWEN3_5, "all-linear"),
    ],
)
def test_flops_equal_torchs_count_of_the_definition(family, changes, targets, training, tmp_path, monkeypatch):
    small_config(family, **changes | {"sliding_window": LENGTH}).save_pretrained(tmp_path)
    with built(f"--model {tmp_path} --attn-implementation eager --lora-targets {targets}") as (trainer, _, _):
        model = trainer.model
    ids = torch.arange(LENGTH)[None]
    embedded = model.get_input_embeddings()(ids).requires_grad_()  # The formula gives every layer's input a gradient.
    stock_loss = model(inputs_embeds=embedded, labels=ids).loss

    use_definitions(model, monkeypatch)
    with FlopCounterMode(display=False) as counter:
        loss = model(inputs_embeds=embedded.clone(), labels=ids, use_cache=False).loss
        attention = [kinds for path, kinds in counter.get_flop_counts().items() if path.endswith(".self_attn")]
        scores = sum(kinds[torch.ops.aten.bmm] for kinds in attention)
        if training:
            loss.backward()
            scores *= 3  # Both factors of each product get a gradient.
    assert loss.item() == pytest.approx(stock_loss.item(), rel=1e-4)

    wanted = (counter.get_total_flops() - scores / 2) / LENGTH  # Eager attention also computes the masked half.
    assert count_flops(model, forward_only=not training).per_token(LENGTH) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "ignored"),
    [
        ("llama", {}, {"sliding_window": 4}),
        ("mpt", {}, {"sliding_window": 4}),
        ("gpt2", {}, {"head_dim": 8}),
        ("qwen2_moe", MIXTURES["qwen3_moe"] | {"shared_expert_intermediate_size": 40}, {"num_local_experts": 64}),
    ],
)
def test_a_config_key_that_the_model_ignores_leaves_its_flops_alone(family, changes, ignored):
    ids = torch.arange(LENGTH)[None]
    logits = []
    flops = []
    for config in (small_config(family, **changes), small_config(family, **changes | ignored)):
        torch.manual_seed(0)
        logits.append(transformers.AutoModelForCausalLM.from_config(config).eval()(ids, use_cache=False).logits)
        model = build_meta_model(config, options_for("--method full --attn-implementation eager"))
        flops.append(count_flops(model, forward_only=False).per_token(LENGTH))
    assert torch.equal(*logits)
    assert flops[0] == flops[1]
