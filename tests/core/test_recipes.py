"""The add-ons as the script uses them, and what --fast chooses."""

import sys
from types import SimpleNamespace

import pytest
import torch
from harness import INTERPRETED, built, codes
from reference import MIXTURES, QWEN3_5, small_config

from peftbench.core import gpu_support
from peftbench.core.command_line import parse_options, recipe_flags
from peftbench.core.expert_load import measure_expert_load
from peftbench.core.fast import choose_fast
from peftbench.core.resolve import resolve_options

interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
ONE_STEP = "--seq-length 8 --max-steps 1 --skip-iters 0"  # The check makes passes of its own.


@interpreted
@pytest.mark.parametrize("more", ["", "--loss chunked", "--forward-only"])
def test_the_fused_kernels_pass_the_check_and_say_what_ran(more, llama, bench):
    result = bench(f"--model {llama} --kernels FUSED --check --seq-length 8 --max-steps 3 {more}")
    assert (result["exit"], result["check"]["passed"]) == (0, True)
    assert "blocks 0-1: fused\n" in result["stdout"]
    assert ("head and loss: fused" in result["stdout"]) == (not more)


@interpreted
@pytest.mark.parametrize(
    ("flags", "kernel"),
    [("--lora-rank 8", "dropout.add_input_gradient"), ("--lora-rank 65", "low_rank.swiglu_backward")],
)
def test_the_check_covers_the_route_that_dropout_takes(flags, kernel, llama, bench, monkeypatch):
    job = f"--model {llama} --kernels fused --lora-dropout 0.1 --check {ONE_STEP} {flags}"
    result = bench(job)
    assert (result["exit"], "masks_unchecked" in codes(result)) == (0, True)
    monkeypatch.setattr(f"peftbench.addons.fused.{kernel}", lambda *_, **__: None)
    assert bench(job)["exit"] == 4


@interpreted
@pytest.mark.filterwarnings("error:Fused experts run their stock code")
@pytest.mark.parametrize("flags", ["", "--packing --gradient-checkpointing --strategy fsdp2"])
def test_the_check_covers_fused_experts(flags, tmp_path, bench, monkeypatch):
    small_config("mixtral", num_local_experts=4, intermediate_size=32, num_hidden_layers=1).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --kernels fused --lora-targets q_proj,experts --check {ONE_STEP}"
    assert bench(job, *flags.split())["exit"] == 0
    monkeypatch.setattr("peftbench.addons.fused.grouped.outer", lambda *given: torch.zeros_like(given[3]))
    assert bench(job, *flags.split())["exit"] == 4


@interpreted
@pytest.mark.filterwarnings("error:.*stock code")
@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text"])
def test_sinks_and_gemmas_experts_pass_the_check_packed_under_fsdp2(family, tmp_path, bench):
    fewer = {"num_local_experts": 3} if family == "gpt_oss" else {"num_experts": 3}
    small_config(
        family, **MIXTURES[family] | fewer | {"sliding_window": 4}, intermediate_size=32, hidden_size=32
    ).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --kernels fused --lora-targets q_proj,experts --check --packing --strategy fsdp2"
    result = bench(f"{job} {ONE_STEP}")
    assert (result["exit"], result["error"]) == (0, None)


@interpreted
def test_the_pass_that_finds_the_load_holds_no_logits_and_can_use_flash_attention(tmp_path):
    windows = {"head_dim": 16, "sliding_window": 4, "num_local_experts": 4, "intermediate_size": 32}
    small_config("gpt_oss", **windows, output_router_logits=True).save_pretrained(tmp_path)
    seen = []
    with built(f"--model {tmp_path} --kernels fused --seq-length 8") as (trainer, data, world):
        block = trainer.model.get_base_model().model.layers[0]
        block.register_forward_pre_hook(lambda _, __, given: seen.append(given["attention_mask"]), with_kwargs=True)
        trainer.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: seen.append(logits.shape))
        assert len(measure_expert_load(trainer, data, world)["by_layer"]) == 2
    mask, logits_shape = seen
    assert (mask.only_window, logits_shape) == (4, (1, 1, 256))


def test_fast_leaves_liger_its_own_loss():
    assert parse_options(["--fast", "--kernels", "liger"]).loss == "stock"


@interpreted
def test_kernels_that_can_change_nothing_are_refused(bench):
    result = bench("--kernels fused --method full")
    assert result["exit"] == 2
    assert "its norms are trainable" in result["error"]


@pytest.mark.parametrize("flag", ["--kernels fused", "--kernels liger", "--cuda-graphs"])
def test_a_cpu_refuses_what_needs_a_gpu(flag, bench, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    result = bench(flag)
    assert result["exit"] == 2
    assert f"{flag} needs a GPU" in result["error"]


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """The recipe that --fast gives on a GPU. Choosing it touches no device."""
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(gpu_support, "has_usable_gpu", lambda: True)

    def choose(flags="", capability=(9, 0), family="llama", gib=(80, 80), **changes):
        cards = [SimpleNamespace(total_memory=size * 2**30) for size in gib]
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        small_config(family, **changes).save_pretrained(tmp_path)
        argv = f"--fast --device cuda --model {tmp_path} {flags}".split()
        return " ".join(recipe_flags(choose_fast(resolve_options(parse_options(argv)), argv)))

    return choose


FUSED = "--jit-backend eager --loss stock --kernels fused"
LONG = "--gradient-checkpointing --seq-length 8192"
COMPILED = "--jit-backend inductor --loss chunked --kernels stock"


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        ({}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--kernels fused"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--gradient-checkpointing"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--method qlora"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--method qlora", "intermediate_size": 96}, COMPILED),
        ({"flags": "--var-seq-length"}, FUSED),
        ({"flags": "--no-cuda-graphs"}, FUSED),
        ({"flags": "--no-hopper-matmuls"}, f"{FUSED} --cuda-graphs --no-hopper-matmuls"),
        ({"flags": "--no-hopper-matmuls --use-dora"}, COMPILED),
        ({"flags": "--devices 2"}, f"{FUSED} --cuda-graphs --keep-gathered auto"),
        ({"flags": "--devices 2 --strategy ddp"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--simulate-world-size 8"}, f"{FUSED} --cuda-graphs --keep-gathered auto"),
        ({"flags": "--devices 2 --keep-gathered 1"}, f"{FUSED} --cuda-graphs --keep-gathered 1"),
        ({"flags": "--devices 2 --keep-gathered 0"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--devices 2 --no-keep-gathered"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--devices 2 --shard-size 1"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--devices 2 --cpu-offload"}, FUSED),
        ({"flags": "--devices 2 --no-reshard-after-forward"}, FUSED),
        ({"flags": "--devices 2 --use-dora"}, COMPILED),
        ({"flags": LONG}, f"{FUSED} --cuda-graphs --keep-attention"),
        ({"flags": f"{LONG} --seq-length 4095"}, f"{FUSED} --cuda-graphs"),
        ({"flags": f"{LONG} --seq-length 4096"}, f"{FUSED} --cuda-graphs --keep-attention"),
        ({"flags": f"{LONG} --seq-length 8191 --no-cuda-graphs"}, FUSED),
        (
            {"flags": f"{LONG} --keep-attention-blocks 1"},
            f"{FUSED} --cuda-graphs --keep-attention --keep-attention-blocks 1",
        ),
        ({"flags": f"{LONG} --no-keep-attention"}, f"{FUSED} --cuda-graphs"),
        ({"flags": f"{LONG} --checkpoint-blocks 1"}, f"{FUSED} --cuda-graphs"),
        ({"flags": f"{LONG} --activation-offload"}, FUSED),
        ({"flags": f"{LONG} --sdpa-backend math"}, FUSED),
        ({"flags": f"{LONG} --devices 2 --strategy ddp", "gib": (80, 4)}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--skip-iters 1"}, FUSED),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, FUSED),
        ({"family": "mistral", "sliding_window": 16}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--jit-backend inductor"}, COMPILED),
        ({"flags": "--kernels stock"}, COMPILED),
        ({"flags": "--compile-scope model"}, COMPILED),
        ({"flags": "--lora-dropout 0.1"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--lora-rank 65 --adapter-dtype float32 --modules-to-save lm_head"}, f"{FUSED} --cuda-graphs"),
        ({"flags": "--use-dora"}, COMPILED),
        ({"flags": "--method full"}, COMPILED),
        ({"flags": "--lora-targets q_proj,lm_head"}, COMPILED),
        ({"capability": (7, 5)}, COMPILED),
        ({"family": "gemma3_text"}, f"{FUSED} --cuda-graphs"),
        ({"family": "qwen3_5_text", **QWEN3_5}, f"{FUSED} --cuda-graphs"),
        ({"family": "mixtral"}, f"{FUSED} --cuda-graphs"),
        ({"family": "mixtral", "output_router_logits": True}, FUSED),
        ({"family": "gpt_oss", "num_local_experts": 4}, f"{FUSED} --cuda-graphs"),
        ({"family": "olmoe", "flags": "--lora-targets experts", "clip_qkv": 1.0}, FUSED),
        ({"family": "olmoe", "flags": "--lora-targets q_proj", "clip_qkv": 1.0}, COMPILED),
        ({"family": "olmo2"}, COMPILED),
        ({"family": "gpt2"}, COMPILED),
    ],
)
def test_fast_takes_the_best_recipe_that_suits(case, wanted, chosen):
    assert chosen(**case) == wanted


def test_fast_needs_no_add_on(chosen, monkeypatch):
    monkeypatch.setitem(sys.modules, "peftbench.addons.fused", None)
    assert chosen() == COMPILED


@interpreted
def test_the_interpreter_is_refused_in_bfloat16(bench):
    result = bench("--kernels fused --dtype bfloat16")
    assert (result["exit"], "TRITON_INTERPRET" in result["error"]) == (2, True)
