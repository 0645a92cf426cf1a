import numpy as np
import pytest
import torch
from harness import built, options_for
from hypothesis import given
from hypothesis import strategies as st
from reference import GPT2, small_config
from torch.utils.flop_counter import FlopCounterMode

from peftbench.core.environment import new_report
from peftbench.core.memory import forget_peaks, host_peak_bytes, worst_memory
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.model.flops import Flops
from peftbench.core.stats import rate_interval
from peftbench.core.steps import forward_backward

# Base parameters, trainable parameters at rank 16, and FLOPs a token at length 1024.
COUNTS = {
    "meta-llama/Llama-3.2-1B": (1235814400, 11272192, 5211947008),
    "microsoft/Phi-3-mini-4k-instruct": (3821079552, 25165824, 15644491776),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": (7615616512, 40370176, 29139927040),
    "meta-llama/Llama-3.1-8B": (8030261248, 41943040, 31075598336),
    "lmsys/vicuna-13b-v1.5": (13015864320, 62586880, 53040250880),
    "meta-llama/CodeLlama-34b-Instruct-hf": (33743970304, 108920832, 136993570816),
    "meta-llama/Llama-2-70b-hf": (68976648192, 207093760, 280121835520),
}


def counts(flags):
    options = options_for(flags)
    found = draw_blueprint(options, new_report(options)).section
    return found["parameters_base"], found["parameters_trainable"], found["flops_per_token"]


@pytest.mark.parametrize("name", COUNTS)
def test_built_in_shapes_have_the_known_counts(name):
    assert counts(f"--model {name} --seq-length 1024") == COUNTS[name]


def test_tiny_has_the_known_counts():
    assert counts("--lora-rank 8") == (106_816, 16_384, 483_328)


@pytest.mark.parametrize(("family", "changes"), [("llama", {"tie_word_embeddings": True}), ("gpt2", GPT2)])
@pytest.mark.parametrize("flags", ["--method full", "--forward-only"])
def test_flops_equal_those_that_torch_counts(family, changes, flags, tmp_path):
    small_config(family, **changes).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --attn-implementation eager {flags}"
    with built(job) as (trainer, data, world), FlopCounterMode(display=False) as counter:
        forward_backward(trainer, next(data.step(0, world)), True, data.options)
    by_kind = {str(kind): count for kind, count in counter.get_flop_counts()["Global"].items()}
    attention = by_kind.pop("aten.bmm") / 2  # Eager attention also computes the masked half.
    assert counts(job)[2] == pytest.approx((sum(by_kind.values()) + attention) / 32, 1e-4)


def test_only_active_experts_count(tmp_path):
    small_config("mixtral", num_local_experts=8, num_experts_per_tok=2).save_pretrained(tmp_path)
    block = 2 * 64 * 64 + 2 * 64 * 32 + 64 * 8 + 2 * 3 * 64 * 128
    assert counts(f"--model {tmp_path} --method full")[2] == 6 * (2 * block + 256 * 64) + 2 * 6 * 32 * 64


@given(st.integers(2, 300), st.integers(1, 300))
def test_a_sliding_window_counts_the_pairs_in_its_mask(length, window):
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    pairs = ((distance >= 0) & (distance < window)).sum()
    assert abs(Flops(0, 1, [window]).per_token(length) - 2 * pairs / length) <= 1 + 1e-9  # Half of the diagonal.


def test_mfu_is_flops_over_the_datasheet_rate_or_null_with_a_reason(bench, monkeypatch, tmp_path):
    assert "no datasheet rate" in bench()["throughput"]["mfu_reason"]
    monkeypatch.setattr("peftbench.core.environment.device_name", lambda _: "NVIDIA H100 80GB HBM3")
    for dtype, peak in [("bfloat16", 989.4e12), ("float32", 66.9e12)]:
        speed = bench(f"--lora-rank 8 --dtype {dtype}")["throughput"]
        assert speed["mfu"] == pytest.approx(483_328 * speed["tokens_per_second_per_gpu"] / peak, 1e-9)
    small_config("mamba").save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --method full --attn-implementation eager")
    assert (result["throughput"]["mfu"], result["model"]["flops_per_token"]) == (None, None)
    assert result["throughput"]["mfu_reason"] in result["stdout"]


@pytest.mark.parametrize(("steps", "likeness"), [(8, 0), (98, 0), (8, 0.5), (98, 0.5), (98, 0.7), (1000, 0.9)])
def test_the_interval_covers_the_true_rate_when_neighbouring_steps_are_alike(steps, likeness):
    noise = np.random.default_rng(0).normal(0, 0.02, (1000, steps + 100))
    for step in range(1, noise.shape[1]):
        noise[:, step] += likeness * noise[:, step - 1]
    intervals = [rate_interval([500] * steps, 1 + run[100:]) for run in noise]
    assert 0.90 <= np.mean([low <= 500 <= high for low, high in intervals]) <= 0.97


def test_too_few_steps_give_no_interval_and_the_summary_says_so(bench):
    few, enough = bench("--max-steps 9"), bench("--max-steps 10")["throughput"]
    assert few["throughput"]["ci95_low"] is None
    assert "no interval" in few["stdout"]
    assert enough["ci95_low"] < enough["tokens_per_second_per_gpu"] < enough["ci95_high"]


def test_memory_by_component_on_a_cpu(bench):
    memory = bench("--lora-rank 8 --dtype bfloat16 --adapter-dtype float32")["memory"]
    parts = memory["by_component"]
    assert parts["weights_bytes"] == pytest.approx(2 * 106_816 + 4 * 16_384, abs=64)  # Rotary frequencies.
    assert parts["gradients_bytes"] == 4 * 16_384
    assert parts["optimizer_bytes"] == 8 * 16_384 + 4 * 28  # Two moments, and a step count for each tensor.
    assert (memory["peak_allocated_bytes"], memory["peak_reserved_bytes"], parts["activations_bytes"]) == (None,) * 3


def test_the_host_peak_remembers_memory_that_was_freed():
    forget_peaks(torch.device("cpu"))
    before = host_peak_bytes()
    torch.ones(2**27)
    assert host_peak_bytes() - before == pytest.approx(2**29, 0.1)


def test_memory_is_the_worst_ranks():
    first = {"peak_allocated_bytes": 5, "host_peak_bytes": 9, "by_component": {"weights_bytes": 1}}
    second = {"peak_allocated_bytes": 7, "host_peak_bytes": 2, "by_component": {"weights_bytes": 3}}
    assert worst_memory([first, second]) == second | {"host_peak_bytes": 9}
