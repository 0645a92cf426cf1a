"""The fused kernels on mixtures of experts, gpt-oss and Gemma, held to plain transformers + peft."""

import copy
import math
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from peft_models import ALL_FUSED, DEVICE, ODD, batch, errors, lora_model, outcome
from reference import SMALL

pytest.importorskip("triton")
from peftbench.addons import fused
from peftbench.addons.fused import expert_passes, grouped, sinks, wide_heads, window
from peftbench.addons.fused.pinned_routing import pin_routing

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = {"target_modules": ATTENTION, "target_parameters": STACKS}
QWEN = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MIXTRAL = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 24}
WINDOWED = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GPT_OSS = MIXTRAL | WINDOWED | {"initializer_range": 0.6}  # Large enough to reach the clamps.
GEMMA4 = WINDOWED | {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 2.0,
}
BESIDE = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
SHARED = {"shared_expert_intermediate_size": 40}
pytestmark = pytest.mark.filterwarnings("ignore:The following .* keys did not match")


def model_of(family, lora=None, **changes):
    model = lora_model(family, lora, **changes)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("_bias", "layer_scalar")):
                tensor += 0.3 * torch.randn_like(tensor)
    return model


def assert_like_stock(model, inputs=None):
    """Returns what `apply` said, less what it says of attention."""
    inputs = inputs or batch()
    wanted = outcome(copy.deepcopy(model), inputs)
    changes = fused.apply(model)
    assert max(errors(outcome(model, inputs), wanted).values()) < 2e-4
    return [change for change in changes if "flash attention" not in change]


def is_all_fused(changes):
    return all(change.endswith((": fused", ": fused, in chunks")) for change in changes)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", QWEN | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
        ("qwen2_moe", QWEN | SHARED),
        ("mixtral", MIXTRAL | {"router_jitter_noise": 0.0, "output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("gpt_oss", GPT_OSS | {"output_router_logits": True}),
    ],
)
def test_a_mixture_of_experts_has_stocks_loss_and_gradients(family, changes, recwarn):
    model = model_of(family, EXPERTS, **changes)
    assert fused.suits(model)
    said = assert_like_stock(model)
    assert (is_all_fused(said), len(said)) == (True, 4 + ("shared_expert_intermediate_size" in changes))
    assert not [warning for warning in recwarn if "stock code" in str(warning.message)]


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear"},  # peft adapts the router too, and doubles the rank of gate and up.
        {"target_modules": ["q_proj"]},
        {"target_modules": [], "target_parameters": STACKS[:1], "r": 70},
        {"target_modules": ["o_proj"], "target_parameters": STACKS[1:], "use_rslora": True},
    ],
)
def test_any_targets_and_ranks_among_the_experts(lora):
    assert is_all_fused(assert_like_stock(model_of("qwen3_moe", lora, **QWEN, num_hidden_layers=1)))


def test_uneven_loads_over_many_tiles_and_an_expert_with_no_token(monkeypatch):
    monkeypatch.setattr(expert_passes, "GATING_TILE", (16, 64, 4))
    sizes = {"hidden_size": 80, "moe_intermediate_size": 72, "num_experts": 4, "num_hidden_layers": 1}
    model = model_of("qwen3_moe", EXPERTS, **QWEN | sizes)
    chosen = torch.tensor([[3, 0]] * 66 + [[2, 3]] * 3, device=DEVICE)
    router = model.get_base_model().model.layers[0].mlp.gate
    router.register_forward_hook(lambda _module, _inputs, routed: (*routed[:2], chosen))
    assert_like_stock(model, batch(1, len(chosen)))
    assert len(chosen) > grouped.TILINGS["float32"][0]
    assert not model.get_base_model().model.layers[0].mlp.experts.lora_A["default"].weight.grad[5:10].any()


def test_no_adapter_is_merged_and_no_stack_gets_a_gradient(monkeypatch):
    model = model_of("mixtral", EXPERTS, **MIXTRAL, num_hidden_layers=1)
    fused.apply(model)
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")  # It is how peft merges.
    assert all(gradient.any() for gradient in outcome(model, batch()).values())


@pytest.mark.parametrize("lora", [{}, {"r": 65}], ids=["folded", "around the linear layers"])
@pytest.mark.parametrize(("family", "changes"), [("gemma4_text", GEMMA4 | BESIDE), ("qwen2_moe", QWEN | SHARED)])
def test_an_mlp_beside_the_experts_is_fused_too(family, changes, lora):
    targets = {"target_modules": r".*\.(o|gate|up|down)_proj", "target_parameters": STACKS}
    said = assert_like_stock(model_of(family, targets | lora, **changes))
    assert not [change for change in said if "left alone" in change]


def test_a_shared_expert_with_a_clamp_is_left_alone():
    model = model_of("qwen2_moe", EXPERTS, **QWEN | SHARED, num_hidden_layers=1)
    shared = model.get_base_model().model.layers[0].mlp.shared_expert
    shared.act_fn = torch.nn.Sequential(torch.nn.Hardtanh(-math.inf, 30), torch.nn.SiLU())
    assert any(change.startswith("shared experts of block 0: left alone") for change in fused.apply(model))


def test_experts_are_fused_in_a_block_that_is_left_alone():
    model = model_of("gemma4_text", EXPERTS, **GEMMA4 | BESIDE | {"hidden_size_per_layer_input": 8})
    assert not fused.suits(model)
    blocks, experts, _ = assert_like_stock(model)
    assert (blocks.startswith("blocks 0-1: left alone"), experts) == (True, "experts of blocks 0-1: fused")


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_experts_with_another_activation_are_left_alone(activation):
    model = model_of("mixtral", EXPERTS, **MIXTRAL, hidden_act=activation, num_hidden_layers=1)
    assert not fused.suits(model)
    assert assert_like_stock(model)[1].startswith("experts of block 0: left alone, because their activation")


def test_experts_that_become_trainable_run_their_stock_code():
    stock, model = (model_of("mixtral", {"target_modules": ["q_proj"]}, **MIXTRAL) for _ in range(2))
    fused.apply(model)
    for one in (stock, model):
        one.get_base_model().model.layers[0].mlp.experts.requires_grad_()
    with pytest.warns(UserWarning, match="their own weights are trainable"):
        assert max(errors(outcome(model, batch()), outcome(stock, batch())).values()) < 2e-4


def test_adapters_on_experts_can_be_disabled_and_open_in_plain_peft(tmp_path):
    model = model_of("gpt_oss", EXPERTS, **GPT_OSS).eval()
    base = copy.deepcopy(model).unload()
    fused.apply(model)
    inputs = {"input_ids": batch(1, 7)["input_ids"], "use_cache": False}
    close = {"atol": 2e-3, "rtol": 1e-3}
    with model.disable_adapter():
        torch.testing.assert_close(model(**inputs).logits, base(**inputs).logits, **close)
    model.save_pretrained(tmp_path)
    opened = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(model(**inputs).logits, opened(**inputs).logits, **close)
    how = {"input_ids": inputs["input_ids"], "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**how), opened.generate(**how))


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}], ids=["folded", "around the linear layers"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma", {"head_dim": 16}),
        ("gemma2", WINDOWED | {"final_logit_softcapping": 2.0}),
        ("gemma3_text", WINDOWED),
        ("gemma4_text", GEMMA4),
    ],
)
def test_gemma_has_stocks_loss_and_gradients(family, changes, lora):
    blocks, *rest = assert_like_stock(model_of(family, lora, **changes))
    assert blocks.startswith("blocks 0-1: fused")
    assert rest == ["final norm: fused", "head and loss: fused, in chunks"]


def with_vision_tower(family, text):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    images = {"gemma3": {"image_size": 8, "patch_size": 4}, "gemma4": {"num_key_value_heads": 2, "head_dim": 8}}
    tokens = {"gemma3": {"mm_tokens_per_image": 4, "image_token_id": 250}, "gemma4": {}}
    settings = {
        "text_config": SMALL | ODD | text | {"pad_token_id": 0},
        "vision_config": sizes | images[family],
    } | tokens[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    targets = r".*language_model.*\.(q|down)_proj"
    return (
        peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).to(DEVICE).train()
    )


@pytest.mark.parametrize(("family", "text"), [("gemma3", WINDOWED), ("gemma4", GEMMA4)])
def test_gemma_with_its_vision_tower_is_fused(family, text, recwarn):
    model = with_vision_tower(family, text)
    inputs = batch(1, 11)
    if family == "gemma3":  # An image's tokens see each other, within the window and beyond it.
        inputs["input_ids"][0, 3:7] = 250
        inputs["token_type_ids"] = (inputs["input_ids"] == 250).long()
        inputs["pixel_values"] = torch.randn(1, 3, 8, 8, device=DEVICE)
        torch.nn.init.normal_(model.get_base_model().model.multi_modal_projector.mm_input_projection_weight)
    assert fused.suits(model)
    assert assert_like_stock(model, inputs) == ALL_FUSED
    assert not [warning for warning in recwarn if "stock code" in str(warning.message)]


@pytest.mark.parametrize("tile_scores", [2 * 4 * 11 * 3, 2**20])
def test_heads_too_wide_for_flash_attention_run_in_tiles(tile_scores, monkeypatch):
    monkeypatch.setattr(wide_heads, "TILE_SCORES", tile_scores)
    model = model_of("gemma4_text", **GEMMA4 | {"global_head_dim": 264, "num_global_key_value_heads": 2})
    with patch.object(wide_heads, "attention", wraps=wide_heads.attention) as tiled:
        assert_like_stock(model)
    assert tiled.call_count == 1


@pytest.mark.skipif("granite_swa" not in transformers.CONFIG_MAPPING, reason="needs a later transformers")
def test_a_block_that_gets_no_rotary_angles_runs_its_stock_code():
    stock, model = (model_of("granite_swa", layer_rope_theta=[1e4, 0], **WINDOWED) for _ in range(2))
    fused.apply(model)
    with pytest.warns(UserWarning, match="no rotary angles"):
        assert max(errors(outcome(model, batch()), outcome(stock, batch())).values()) < 2e-4


def test_a_family_with_no_router_loss_gets_none():
    model = model_of("aria_text", {"target_modules": ["q_proj"]}, moe_num_experts=4, num_hidden_layers=1)
    if not fused.experts.find_experts(model):
        pytest.skip("this transformers has not fused Aria's experts")
    assert_like_stock(model, batch() | {"output_router_logits": True})


@pytest.mark.gpu
def test_experts_train_under_autocast():
    model = model_of("qwen3_moe", EXPERTS, **QWEN | {"num_experts_per_tok": 5, "initializer_range": 0.02}).bfloat16()
    fused.apply(model)
    wanted = outcome(model, batch())
    with torch.autocast("cuda", torch.bfloat16):
        assert max(errors(outcome(model, batch()), wanted).values()) < 0.05


def test_blocks_that_share_keys_and_values_are_left_alone():
    changes = GEMMA4 | {"num_hidden_layers": 4, "layer_types": 2 * WINDOWED["layer_types"], "num_kv_shared_layers": 2}
    with pytest.raises(ValueError, match="blocks 0-1: left alone, because blocks share their keys"):
        fused.apply(model_of("gemma4_text", **changes))


def flash_scores(query, key, starts, scale, size):
    tokens = torch.arange(len(query))
    documents = torch.bucketize(tokens, starts, right=True)
    distance = tokens[:, None] - tokens
    hidden = (distance < 0) | (distance >= (size or math.inf)) | (documents[:, None] != documents)
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return (scale * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(hidden, -math.inf)


def weighted(weights, value):
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(len(weights) // value.shape[1], 1))


def flash_forward(query, key, value, starts, _longest, scale, size):
    scores = flash_scores(query, key, starts, scale, size)
    return weighted(scores.softmax(-1), value), scores.logsumexp(-1)


@torch.enable_grad()
def flash_backward(d_out, query, key, value, out, log_sums, starts, _longest, scale, size):
    """Like the real one, it takes the output and the log-sum-exp on trust."""
    heads = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    weights = (flash_scores(*heads[:2], starts, scale, size) - log_sums[..., None]).exp()
    total = (weighted(weights, heads[2]) * d_out).sum() - (weights.sum(-1).T * (d_out * out.detach()).sum(-1)).sum()
    return torch.autograd.grad(total, heads)


def packed(inputs):
    """The same documents, two to a row."""
    documents, length = inputs["input_ids"].shape
    labels = inputs["labels"].clone()
    labels[:, 0] = -100
    positions = torch.arange(length, device=DEVICE).repeat(documents, 1)
    planes = {"input_ids": inputs["input_ids"], "labels": labels, "position_ids": positions}
    starts = torch.arange(documents + 1, dtype=torch.int32, device=DEVICE) * length
    rows = {name: plane.view(-1, 2 * length) for name, plane in planes.items()}
    return rows | {"cu_seq_lens_q": starts, "use_cache": False}


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU has the real kernel")
@pytest.mark.parametrize(("arrange", "on_flash"), [(dict, True), (packed, True), (packed, False)])
def test_sinks_are_added_to_flash_attentions_results(arrange, on_flash, monkeypatch):
    if on_flash:
        monkeypatch.setattr(window, "suits_flash", lambda *_: True)
        monkeypatch.setattr(sinks, "flash_forward", flash_forward)
        monkeypatch.setattr(sinks, "flash_backward", flash_backward)
        monkeypatch.delattr(sinks, "as_additive")  # No mask is built.
    model = model_of("gpt_oss", {"target_modules": ATTENTION}, **GPT_OSS | {"initializer_range": 0.2})
    wanted = outcome(copy.deepcopy(model), batch(4, 6))
    fused.apply(model)
    assert max(errors(outcome(model, arrange(batch(4, 6))), wanted).values()) < 2e-4
    with torch.no_grad():
        torch.testing.assert_close(model(**arrange(batch(4, 6))).loss, wanted["loss"])


def test_wide_heads_keep_packed_documents_apart(monkeypatch):
    monkeypatch.setattr(wide_heads, "TILE_SCORES", 2 * 4 * 12 * 5)
    model = model_of("gemma4_text", **GEMMA4 | {"global_head_dim": 264, "layer_types": ["full_attention"] * 2})
    wanted = outcome(copy.deepcopy(model), batch(4, 6))
    fused.apply(model)
    inputs = packed(batch(4, 6)) | {"attention_mask": {"full_attention": None}}
    assert max(errors(outcome(model, inputs), wanted).values()) < 2e-4


def test_sinks_with_left_padding_keep_the_mask():
    inputs = batch() | {"attention_mask": (torch.arange(11) >= torch.tensor([[0], [4]])).long().to(DEVICE)}
    inputs["labels"][1, :5] = -100
    assert_like_stock(model_of("gpt_oss", {"target_modules": ATTENTION}, **GPT_OSS), inputs)


ALL_CHOSEN = {"num_experts_per_tok": 5}  # Otherwise rounding changes some tokens' experts, and that hides the rest.


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "lora", "changes", "arrange"),
    [
        ("qwen3_moe", EXPERTS, QWEN | ALL_CHOSEN | {"moe_intermediate_size": 1088}, dict),
        ("gpt_oss", EXPERTS, GPT_OSS | ALL_CHOSEN | {"intermediate_size": 328, "head_dim": 64}, dict),
        ("gpt_oss", EXPERTS, GPT_OSS | ALL_CHOSEN | {"intermediate_size": 328, "head_dim": 64}, packed),
        ("gemma3_text", {}, WINDOWED | {"intermediate_size": 1416, "head_dim": 256}, dict),
        ("gemma4_text", {}, GEMMA4 | {"intermediate_size": 1416, "head_dim": 256, "global_head_dim": 512}, dict),
        ("gemma4_text", EXPERTS, GEMMA4 | BESIDE | {"top_k_experts": 5, "intermediate_size": 328}, dict),
    ],
)
def test_bfloat16_is_within_twice_the_error_of_stock_bfloat16(family, lora, changes, arrange):
    sizes = {"hidden_size": 1152, "initializer_range": 0.03, "sliding_window": 100}
    model = model_of(family, lora | {"r": 16}, **changes | sizes).bfloat16()
    inputs = batch(4, 333)
    wanted = outcome(copy.deepcopy(model).float(), inputs)
    allowed = errors(outcome(copy.deepcopy(model), inputs), wanted)
    assert fused.suits(model)
    fused.apply(model)
    for name, error in errors(outcome(model, arrange(inputs)), wanted).items():
        assert error < (2e-3 if name == "loss" else 2 * allowed[name]), name


def test_pinned_routing_follows_the_token_and_not_its_value_or_place():
    chosen = []
    for dtype, ids in [(torch.float32, batch(2, 40)["input_ids"]), (torch.bfloat16, batch(2, 40)["input_ids"].flip(1))]:
        model = model_of("qwen3_moe", **QWEN, num_hidden_layers=1).to(dtype)
        router = model.get_base_model().model.layers[0].mlp.gate
        pin_routing(model.get_input_embeddings(), [router], 5)
        router.register_forward_hook(lambda _module, _inputs, routed: chosen.append(routed))
        model(input_ids=ids)
    (logits, weights, first), (_, _, second) = chosen
    assert torch.equal(first.view(2, 40, 2), second.view(2, 40, 2).flip(1))
    assert not torch.equal(first, logits.topk(2).indices)
    assert len(first.unique()) == 5
    torch.testing.assert_close(weights, logits.softmax(-1).gather(1, first))
