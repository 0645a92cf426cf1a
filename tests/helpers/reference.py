"""What the benchmark is held to: plain transformers and peft, with none of this project's code."""

import copy
import json

import peft
import torch
import transformers

SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # At the usual 0.02 every model's loss is about ln(vocabulary).
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT2 = {"n_positions": 64, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
}
QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_TWO_OF_EIGHT = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MIXTURES = {
    "qwen3_moe": _TWO_OF_EIGHT,
    "qwen3_5_moe_text": QWEN3_5 | _TWO_OF_EIGHT | {"shared_expert_intermediate_size": 40},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 8},
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24},
}
_random = torch.Generator().manual_seed(0)
ROWS = [torch.randint(256, (length,), generator=_random).tolist() for length in (32, 5, 17, 29, 2, 11, 32, 23)]


def small_config(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | changes))


def write_checkpoint(folder, model_type, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(model_type, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Biases of 0 and norms of 1 would hide their own absence.
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def write_rows(path, rows=ROWS):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


def padded(rows):
    labels = torch.tensor([row + [-100] * (max(map(len, rows)) - len(row)) for row in rows])
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


def stock_model(folder, adapters=None, targets="all-linear", **lora_settings):
    """With `adapters`, a LoRA model that holds them; without, the base model with every weight trainable."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if adapters:
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=targets, **lora_settings)
        model = peft.get_peft_model(model, lora)
        assert adapters.keys() == {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        model.load_state_dict(adapters, strict=False)
    return model.train()


def assert_matches_stock(found, folder, rows=ROWS, targets="all-linear", **lora_settings):
    """`found` has the loss and gradients that stock code gives on `rows` as one batch."""
    model = stock_model(folder, found["adapters"], targets, **lora_settings)
    loss = model(**padded(rows)).loss
    loss.backward()
    assert abs(found["loss"] - loss.item()) < 1e-5 * loss.item()
    wanted = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert found["gradients"].keys() == wanted.keys()
    for name, gradient in wanted.items():
        assert gradient.norm() > 0, name
        assert (found["gradients"][name] - gradient).norm() < 1e-4 * gradient.norm(), name
