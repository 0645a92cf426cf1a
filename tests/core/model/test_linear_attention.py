"""Qwen3.5 in a run: packed rows, whose kernels it gets, and the class that its adapter fits."""

import importlib.metadata
import json
import sys

import peft
import pytest
import torch
import transformers
from harness import INTERPRETED, codes
from reference import MIXTURES, QWEN3_5, SMALL, small_config

from peftbench.addons import linear_attention
from peftbench.core.command_line import parse_options
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.model.linear_attention import require_usable_fla
from peftbench.core.resolve import resolve_options

PACKED = "--packing --check --mbs 2 --seq-length 24 --max-steps 1 --skip-iters 0"


@pytest.fixture
def remembering(tmp_path):
    """A checkpoint whose state lasts, as a trained one's does. With random weights it is gone after a token or two."""

    def write(family="qwen3_5_text"):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(small_config(family, **MIXTURES.get(family, QWEN3_5)))
        model.model.layers[0].linear_attn.A_log.data.fill_(-5)
        model.save_pretrained(tmp_path)
        return f"--model {tmp_path} --load-weights"

    return write


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_5_text", ""),
        ("qwen3_5_text", "--attn-implementation eager --gradient-checkpointing"),
        ("qwen3_5_moe_text", "--strategy fsdp2 --lora-targets in_proj_qkv,in_proj_a,experts"),
        pytest.param(
            "qwen3_5_text",
            "--kernels fused --strategy fsdp2 --mbs 1 --seq-length 8",
            marks=pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter"),
        ),
    ],
)
def test_packed_rows_give_what_each_document_gives_alone(family, flags, remembering, bench):
    result = bench(f"{remembering(family)} {PACKED} {flags}")
    assert (result["exit"], result["error"]) == (0, None)
    assert "linear_attention_sha256" in result["environment"]


def test_many_short_documents_keep_float32s_precision_through_many_layers(tmp_path, bench):
    small_config("qwen3_5_text", **QWEN3_5, initializer_range=0.02).save_pretrained(tmp_path)
    rows = [{"input_ids": list(range(7 * row % 200, 7 * row % 200 + 2 + row % 8))} for row in range(60)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = f"--model {tmp_path} --dataset {tmp_path / 'rows.jsonl'} --fixed-num-hidden-layers 8 --strategy fsdp2"
    result = bench(f"{job} {PACKED} --mbs 1 --seq-length 64")
    assert (result["exit"], result["error"]) == (0, None)


def test_a_state_that_outlasts_its_document_is_found(remembering, bench, monkeypatch):
    monkeypatch.setattr(linear_attention, "FORGETTING_ALL", 0.0)
    assert "lets a document see the one before it" in bench(f"{remembering()} {PACKED}")["error"]


@pytest.fixture
def on_a_gpu(tmp_path):
    def draw(flags):
        small_config("qwen3_5_text", **QWEN3_5).save_pretrained(tmp_path)
        options = resolve_options(parse_options(f"--model {tmp_path} --device cuda {flags}".split()), any_gpu=True)
        report = new_report(options)
        return draw_blueprint(options, report).model, options, report

    return draw


def test_the_fused_kernels_need_no_flash_linear_attention(on_a_gpu, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setitem(sys.modules, "fla", None)
    assert codes(on_a_gpu("--kernels fused")[2].result) == []


@pytest.mark.parametrize(
    ("flags", "capability", "triton", "refused"),
    [
        ("", (9, 0), "3.6.0", True),
        ("", (9, 0), "3.7.1", False),
        ("", (8, 0), "3.6.0", False),
        ("--forward-only", (9, 0), "3.6.0", False),
    ],
)
def test_flash_linear_attentions_refusal_comes_before_any_work(
    flags, capability, triton, refused, on_a_gpu, monkeypatch
):
    model, options, _ = on_a_gpu(flags)
    monkeypatch.setattr("peftbench.core.model.linear_attention.has_fla", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: triton)
    messages = []
    try:
        require_usable_fla(model, options)
    except InputError as error:
        messages.append(str(error))
    assert ["Triton 3.7.1" in message for message in messages] == [True] * refused


def test_a_run_names_the_class_that_its_adapter_fits(tmp_path, bench):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=SMALL | QWEN3_5, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    job = f"--model {tmp_path / 'base'} --load-weights --seq-length 12 --max-steps 3 --lr 0.02 --lora-targets q_proj"
    result = bench(f"{job} --save-dir {tmp_path / 'saved'}")
    assert "fits Qwen3_5ForCausalLM. On Qwen3_5ForConditionalGeneration" in " ".join(result["stdout"].split())
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    opened = peft.PeftModel.from_pretrained(base, next((tmp_path / "saved").rglob("adapter_config.json")).parent)
    assert all(weight.any() for name, weight in opened.named_parameters() if "lora_B" in name)
    assert "saved_for_text_model" not in codes(bench(job))


def test_heads_too_wide_for_flash_attention_pack(tmp_path, bench):
    small_config("mistral", head_dim=264, sliding_window=5).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} {PACKED}")
    assert (result["exit"], "packed_with_mask" in codes(result)) == (0, True)
