"""Small peft models for the add-ons, outside any run: on a GPU where there is one."""

import peft
import torch
import transformers
from reference import small_config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ODD = {"hidden_size": 48, "intermediate_size": 72, "vocab_size": 251}
ALL_FUSED = ["blocks 0-1: fused", "final norm: fused", "head and loss: fused, in chunks"]


def lora_model(family="llama", lora=None, device=DEVICE, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(family, **ODD | changes))
    config = {"task_type": "CAUSAL_LM", "r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | (lora or {})
    model = peft.get_peft_model(model, peft.LoraConfig(**config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "lora_B" in name:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(device).train()


def batch(rows=2, length=11):
    ids = torch.randint(251, (rows, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def outcome(model, inputs):
    torch.manual_seed(2)
    model.zero_grad()
    loss = model(**inputs).loss
    (3 * loss).backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def errors(found, wanted):
    assert found.keys() == wanted.keys()
    return {name: ((found[name] - value).norm() / value.norm()).item() for name, value in wanted.items()}
