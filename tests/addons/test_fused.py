"""The fused add-on in a plain peft loop: on a GPU where there is one, else in Triton's interpreter."""

import copy

import peft
import pytest
import torch
from peft_models import ALL_FUSED, DEVICE, batch, errors, lora_model, outcome

pytest.importorskip("triton")
from peftbench.addons import fused
from peftbench.addons.fused import functions, head, low_rank, window


def assert_like_stock(model, inputs=None):
    """Returns what `apply` said."""
    wanted = outcome(copy.deepcopy(model), inputs or batch())
    changes = fused.apply(model)
    assert all(error < 1e-4 for error in errors(outcome(model, inputs or batch()), wanted).values())
    return changes


@pytest.fixture
def called():
    """The kinds of module that are called."""
    kinds = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: kinds.add(type(module).__name__)):
        yield kinds


FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 20},
    "mistral": {"sliding_window": None},
    "phi3": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_stock_ones(family, called):
    model = lora_model(family, **FAMILIES[family])
    assert fused.suits(model)
    assert assert_like_stock(model) == ALL_FUSED
    called.clear()
    outcome(model, batch(1, 3))
    assert not [kind for kind in called if kind.endswith(("Linear", "MLP", "Attention"))]


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["up_proj", "o_proj"]},
        {"target_modules": ["down_proj"]},
        {"rank_pattern": {"k_proj": 17, "gate_proj": 33}, "alpha_pattern": {"up_proj": 3}, "use_rslora": True},
    ],
)
def test_any_targets_ranks_and_scales(lora):
    assert assert_like_stock(lora_model(lora=lora)) == ALL_FUSED


def test_a_hook_on_an_adapters_dropout_is_not_passed_over():
    model = lora_model(num_hidden_layers=1)
    dropout = model.get_base_model().model.layers[0].mlp.up_proj.lora_dropout["default"]
    dropout.register_forward_hook(lambda _module, _inputs, out: 3 * out)
    assert "hooked" in assert_like_stock(model)[0]


def test_many_tiles_and_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_TOKENS", 100)
    rows, columns, _, *rest = low_rank.TILINGS["swiglu_backward"]
    monkeypatch.setitem(low_rank.TILINGS, "swiglu_backward", (rows, columns, 2, *rest))  # Several programs a column.
    assert_like_stock(lora_model(num_hidden_layers=1, intermediate_size=300), batch(1, 259))


def test_a_vocabulary_wider_than_a_block_of_the_loss_kernel():
    ids = torch.tensor([[5, 16383, 16384, 16499]], device=DEVICE)
    assert_like_stock(lora_model(num_hidden_layers=1, vocab_size=16500), {"input_ids": ids, "labels": ids})


@pytest.mark.parametrize(
    ("family", "lora", "why"),
    [
        ("phi3", {"use_dora": True, "lora_dropout": 0.3}, "DoRA"),
        ("llama", {"use_dora": True}, "DoRA"),
    ],
)
def test_other_adapters_take_the_slower_route_and_say_so(family, lora, why):
    model = lora_model(family, lora)
    assert not fused.suits(model)
    first = assert_like_stock(model)[0]
    assert "around the linear layers" in first
    assert why in first


@pytest.mark.parametrize(
    "more",
    [
        lambda ids: {"attention_mask": (torch.arange(11) >= torch.tensor([[0], [4]])).long().to(DEVICE)},
        lambda ids: {"position_ids": (torch.arange(11) % torch.tensor([[4], [7]])).to(DEVICE), "use_cache": False},
        lambda ids: {"num_items_in_batch": 50, "shift_labels": ids.roll(2, 1)},
    ],
    ids=["left padding", "packing", "a trainer's inputs"],
)
@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_other_inputs(more, family, changes):
    inputs = batch()
    inputs["labels"][1, :5] = -100
    assert_like_stock(lora_model(family, **changes), inputs | more(inputs["input_ids"]))


@pytest.mark.parametrize(
    ("family", "changes", "masks"),
    [
        ("phi3", {"sliding_window": 4}, [4, 4]),
        ("mistral", {"sliding_window": 10}, [10, 10]),
        ("mistral", {"sliding_window": 11}, [None, None]),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}, [None, 4]),
    ],
)
def test_a_sliding_window_reaches_the_blocks_as_a_number(family, changes, masks):
    model, seen = lora_model(family, **changes), []
    assert_like_stock(model)
    for layer in model.get_base_model().model.layers:
        layer.register_forward_pre_hook(lambda _, __, given: seen.append(given["attention_mask"]), with_kwargs=True)
    model(**batch(), attention_mask=torch.ones(2, 11, device=DEVICE))
    assert seen == masks


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_keeps_its_sliding_window(cache):
    stock, model = (lora_model("mistral", sliding_window=4).eval() for _ in range(2))
    fused.apply(model)
    how = {"input_ids": batch()["input_ids"], "max_new_tokens": 3, "cache_implementation": cache, "do_sample": False}
    how |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    torch.testing.assert_close(model.generate(**how).logits, stock.generate(**how).logits, atol=1e-4, rtol=1e-4)


def test_checkpointing_by_transformers():
    model = lora_model()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_like_stock(model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("granite", {"residual_multiplier": 0.9}),
        ("gemma", {"head_dim": 12, "hidden_act": "relu"}),
        ("helium", {"head_dim": 12}),
        ("olmo2", {}),
        ("phi3", {"resid_pdrop": 0.001}),
        ("glm", {"head_dim": 12}),
    ],
)
def test_look_alikes_are_refused_and_untouched(family, changes):
    model = lora_model(family, {"target_modules": ["o_proj"]}, **changes)
    with pytest.raises(ValueError, match="blocks 0-1: left alone, because"):
        fused.apply(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_only_the_parts_that_differ_are_left_alone():
    model = lora_model("smollm3", no_rope_layers=[1, 0])
    model.get_base_model().loss_function = lambda logits, **_: logits.square().mean()
    left = [change.partition(":")[0] for change in assert_like_stock(model) if "left alone" in change]
    assert left == ["block 1", "head and loss"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.1}), ("phi3", {"partial_rotary_factor": 0.34})],
)
def test_a_scaled_head_and_a_partial_rotary_embedding_are_fused(family, changes):
    assert assert_like_stock(lora_model(family, **changes)) == ALL_FUSED


def test_a_hook_added_later_still_runs():
    model, seen = lora_model(), []
    fused.apply(model)
    model.base_model.model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append("mlp"))
    model.base_model.model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: seen.append("up"))
    with pytest.warns(UserWarning, match="runs its stock code"):
        outcome(model, batch())
    assert seen == ["mlp", "up"]


def test_the_model_still_evaluates_generates_merges_and_saves(tmp_path):
    stock = lora_model().eval()
    model = copy.deepcopy(stock)
    addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    fused.apply(model)
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == addresses
    inputs, close = batch(1, 5) | {"use_cache": False}, {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, **close)
    with model.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, **close)
    how = {"input_ids": inputs["input_ids"], "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**how), stock.generate(**how))
    model.save_pretrained(tmp_path / "fused")
    stock.save_pretrained(tmp_path / "stock")
    assert len({path.read_bytes() for path in tmp_path.glob("*/adapter_model.safetensors")}) == 1
    torch.testing.assert_close(model.merge_and_unload()(**inputs).logits, stock(**inputs).logits, **close)


def test_a_label_outside_the_vocabulary_does_not_pass_for_a_loss():
    model, inputs = lora_model(), batch()
    fused.apply(model)
    inputs["labels"][0, 3] = 251
    assert model(**inputs).loss.isnan()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "rank", "length", "adapter_dtype"),
    [("qwen2", 16, 1024, torch.bfloat16), ("qwen3", 7, 333, torch.float32), ("phi3", 64, 1101, torch.bfloat16)],
)
def test_bfloat16_is_within_twice_the_error_of_stock_bfloat16(family, rank, length, adapter_dtype):
    sizes = {"hidden_size": 512, "intermediate_size": 1416, "vocab_size": 40003, "initializer_range": 0.04}
    model, inputs = lora_model(family, {"r": rank}, **sizes).bfloat16(), batch(2, length)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(adapter_dtype if parameter.requires_grad else torch.bfloat16)
    wanted = outcome(copy.deepcopy(model).float(), inputs)
    stock = errors(outcome(copy.deepcopy(model), inputs), wanted)
    assert fused.apply(model) == ALL_FUSED
    for name, error in errors(outcome(model, inputs), wanted).items():
        assert error < (1e-3 if name == "loss" else 2 * stock[name]), name


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "shared_heads"), [(2, 2), (5, 4), (200, 1)])
def test_flash_attention_sees_exactly_the_window(size, shared_heads):
    torch.manual_seed(0)
    heads = [torch.randn(2, n, 333, 80, device=DEVICE).half().requires_grad_() for n in (4, shared_heads, shared_heads)]
    assert window.suits_flash(*heads)
    query, key, value = (x.float().repeat_interleave(4 // x.shape[1], 1) for x in heads)
    distance = torch.arange(333, device=DEVICE)[:, None] - torch.arange(333, device=DEVICE)
    weights = (0.2 * query @ key.mT).masked_fill((distance < 0) | (distance >= size), -torch.inf).softmax(-1)
    outs = window.attention(None, *heads, size, scaling=0.2)[0].float(), (weights @ value).transpose(1, 2)
    d_out = torch.randn_like(outs[0])
    found, wanted = (
        dict(enumerate([out, *map(torch.Tensor.float, torch.autograd.grad(out, heads, d_out))])) for out in outs
    )
    assert max(errors(found, wanted).values()) < 3e-3


def test_a_small_adapter_is_not_rounded_away_beside_a_large_residual():
    torch.manual_seed(0)
    x, weight, skip, low, b = (torch.randn(64, n, device=DEVICE).half() for n in (32, 32, 64, 4, 4))
    skip, layer = skip.sign() * 100, functions.Linear(weight / 6, None, None, b, 0.005)  # float16 steps by 1/16 there.
    effect = functions.project(x, layer, low, skip).float() - functions.project(x, layer, 0 * low, skip).float()
    wanted = 0.005 * low.float() @ b.float().T
    assert ((effect * wanted).sum() / wanted.square().sum()).item() == pytest.approx(1, abs=0.1)


def add_wider_adapter(model):
    torch.manual_seed(3)
    model.add_adapter("wider", peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.set_adapter("wider")


def adapt_again(model):
    torch.manual_seed(3)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model.unload(), lora)


def train_norms(model):
    torch.manual_seed(3)
    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["input_layernorm"], init_lora_weights=False)
    model.add_adapter("norms", lora)
    model.set_adapter("norms")


def halve_activations(model):
    model.get_base_model().model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, out: out / 2)


def halve_gradients(model):
    model.get_base_model().model.layers[1].mlp.register_full_backward_pre_hook(lambda _, d_out: (d_out[0] / 2,))


def drop_attention(model):
    model.get_base_model().model.layers[1].self_attn.attention_dropout = 0.5


def own_loss(model):
    model.get_base_model().loss_function = lambda logits, **_: logits.square().mean()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [add_wider_adapter, adapt_again, train_norms, halve_activations, halve_gradients, drop_attention, own_loss],
)
def test_a_later_change_to_the_model_takes_effect(change):
    stock, model = (lora_model(lora={"target_modules": ["q_proj"]}) for _ in range(2))
    fused.apply(model)
    found, wanted = (outcome(change(one) or one, batch()) for one in (model, stock))
    assert all(error < 1e-4 for error in errors(found, wanted).values())


@pytest.mark.parametrize("more", [{}, {"num_items_in_batch": 0}])
def test_a_batch_with_no_target_leaves_the_gradients_zero(more):
    model, inputs = lora_model(), batch() | more
    inputs["labels"].fill_(-100)
    fused.apply(model)
    found = outcome(model, inputs)
    assert found.pop("loss").isnan()  # As in stock.
    assert not any(gradient.any() for gradient in found.values())


def test_applying_twice_says_so():
    model = lora_model()
    fused.apply(model)
    with pytest.raises(ValueError, match="already fused"):
        fused.apply(model)
