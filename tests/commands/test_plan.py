import contextlib
import io
import json
import shlex
from collections import Counter

import numpy as np
import pytest
import torch
from harness import INTERPRETED, ROOT, built, codes, missing_keys, options_for
from hypothesis import given
from hypothesis import strategies as st
from reference import MIXTURES, QWEN3_5, small_config

from peftbench.commands import plan
from peftbench.commands.plan.estimate import Estimate
from peftbench.commands.plan.ledger import Ledger
from peftbench.commands.plan.links import HOP_SECONDS, Links
from peftbench.commands.plan.text import describe
from peftbench.core.command_line import parse_options
from peftbench.core.errors import InputError
from peftbench.core.memory import release_memory
from peftbench.core.model.build import build_meta_model
from peftbench.core.model.config import load_config
from peftbench.core.options import Options
from peftbench.core.parallel.traffic import Collective
from peftbench.core.steps import Loop, new_optimizer

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 1000, "num_key_value_heads": 4}
TARGETS = "--lora-targets q_proj,down_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape")
    small_config("llama", **SHAPE).save_pretrained(folder)
    return folder


def estimate_for(flags, **settings):
    options = options_for(flags)
    config = load_config(options)[0]
    return Estimate(build_meta_model(config, options), config, options, **settings), options


def estimated(flags, **settings):
    estimate, options = estimate_for(flags, **settings)
    estimate.add(options.mbs)
    return estimate.peak_of(options)(options.mbs) | {"workspace_bytes": 0}  # That is cuBLAS's.


def really_allocated(flags):
    """The peak of a later step with real tensors, from the allocator's own events."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        with built(flags) as (trainer, data, world):
            optimizer = new_optimizer(trainer, data.options)
            for number in range(3):
                release_memory()
                with torch.profiler.record_function(f"step {number}"):
                    Loop(trainer, data, world, optimizer).step(number)
        del trainer, optimizer
        release_memory()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    step = next(event for event in events if event.name() == "step 2")
    changes = [event for event in events if event.name() == "[memory]" and event.start_ns() < step.end_ns()]
    held = np.cumsum([event.nbytes() for event in changes])
    return held[[event.start_ns() > step.start_ns() for event in changes]].max()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--gradient-checkpointing --loss chunked --grad-acc-steps 3",
        "--method full --mbs 1",
        "--method full --strategy ddp",
        "--forward-only",
        "--simulate-world-size 8 --mbs 1 --gradient-checkpointing",
        "--simulate-world-size 4 --mbs 1 --no-reshard-after-forward",
        "--simulate-world-size 8 --mbs 1 --method full --prefetch 2 --grad-acc-steps 2",
    ],
)
def test_the_trace_gives_the_peak_of_real_tensors(flags, model):
    job = f"--model {model} --fixed-num-hidden-layers 9 --mbs 4 --seq-length 48 {TARGETS} {flags}"
    assert sum(estimated(job).values()) == pytest.approx(really_allocated(job), 0.02)


@pytest.mark.parametrize("flags", ["--gradient-checkpointing", "--method full", "--simulate-world-size 64"])
def test_a_few_blocks_give_the_peak_of_a_full_trace(flags):
    job = f"--model meta-llama/Llama-2-70b-hf --dtype bfloat16 --fixed-num-hidden-layers 14 {TARGETS} {flags}"
    assert estimate_for(job)[0].depths == [3, 4]
    assert estimated(job) == pytest.approx(estimated(job, every_layer=True), 1e-4, abs=2**20)


@pytest.mark.parametrize("length", [512, 320])
def test_linear_attention_is_traced_to_the_peak_of_real_tensors(length, tmp_path):
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}  # So that it holds most of the memory.
    small_config("qwen3_5_text", **QWEN3_5 | heads).save_pretrained(tmp_path)
    flags = f"--model {tmp_path} --seq-length {length} --dtype bfloat16"
    assert sum(estimated(flags).values()) == pytest.approx(really_allocated(flags), rel=0.05)


def test_the_trace_of_linear_attention_takes_no_more_operations_for_longer_rows(tmp_path, monkeypatch):
    small_config("qwen3_5_text", **QWEN3_5).save_pretrained(tmp_path)
    operations = Counter()
    stock = Ledger.note
    for length in (256, 4096):
        monkeypatch.setattr(Ledger, "note", lambda *args, key=length: operations.update([key]) or stock(*args))
        estimated(f"--model {tmp_path} --seq-length {length}")
    assert 0 < operations[4096] <= operations[256]


def test_a_model_with_no_sdpa_is_planned_on_flex_attention(tmp_path):
    small_config("gpt_oss", **MIXTURES["gpt_oss"]).save_pretrained(tmp_path)

    def planned(flags):
        return plan.make_plan(*plan.read_arguments(f"--model {tmp_path} --seq-length 4096 {flags}".split()))

    flex = planned("")
    scores_bytes = 2 * 4 * 4096**2  # Of one layer.
    assert flex["not_traced"] == []
    assert flex["job"]["by_component"]["activations_bytes"] < scores_bytes / 2
    assert planned("--attn-implementation eager")["job"]["by_component"]["activations_bytes"] > 2 * scores_bytes
    assert "attention by flex_attention" in describe(flex)
    assert "2 x self_attn.o_proj at rank 16" in describe(flex)


def test_a_pattern_of_blocks_is_traced_in_whole_periods(tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 8 + ["sliding_attention"], "sliding_window": 8}
    small_config("qwen2", num_hidden_layers=17, use_sliding_window=True, **kinds).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --dtype bfloat16 --lora-targets q_proj"
    assert estimate_for(job)[0].depths == [5, 7]
    assert estimated(job) == pytest.approx(estimated(job, every_layer=True), 1e-3)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_other_ranks_and_batches_follow_from_two_traces(method):
    job = f"--model meta-llama/Llama-3.1-8B --dtype bfloat16 --seq-length 1024 --method {method} {TARGETS}"
    estimate, _ = estimate_for(f"{job} --simulate-world-size 8")
    estimate.add(1, 5)
    other = f"{job} --simulate-world-size 256 --shard-size 64 --mbs 12"
    derived = estimate.peak_of(options_for(other))(12) | {"workspace_bytes": 0}
    assert sum(derived.values()) == pytest.approx(sum(estimated(other).values()), 0.01)


def test_offloaded_state_is_not_on_the_gpu(model):
    job = f"--model {model} --strategy fsdp2 {TARGETS}"
    kept = estimated(job)
    offloaded = estimated(f"{job} --cpu-offload")
    assert offloaded["optimizer_bytes"] == 0 < kept["optimizer_bytes"]
    assert offloaded["weights_bytes"] < kept["weights_bytes"] / 100  # The rotary frequencies stay.


def test_a_base_that_stays_gathered_is_counted_as_gathered(model):
    job = f"--model {model} {TARGETS}"
    plain = estimated(job)
    kept = estimated(f"{job} --simulate-world-size 4 --no-reshard-after-forward")
    assert kept["gathered_bytes"] == pytest.approx(plain["weights_bytes"], 0.1)
    assert kept["activations_bytes"] == pytest.approx(plain["activations_bytes"], 0.1)


def planned(flags):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        assert plan.main([*flags.split(), "--output", "-"]) == 0
    return json.loads(out.getvalue()) | {"text": err.getvalue()}


@pytest.fixture(scope="module")
def four_cards():
    job = "--model microsoft/Phi-3-mini-4k-instruct --seq-length 1024 --lora-targets o_proj"
    return planned(f"{job} --gpu rtx3090 --gpus 4 --link-speed 10 --one-gpu-rate 4000")


def test_the_links_limit_is_what_a_hand_calculation_gives(four_cards):
    block = 2 * (12 * 3072**2 + 2 * 3072)
    rest = 2 * (2 * 32064 * 3072 + 3072)
    adapters = 2 * 16 * 3072
    sent = 3 / 4 * (32 * (2 * (block + 2 * adapters) + 4 * adapters) + rest)
    seconds = sent / 10e9 + (3 * 32 + 1) * 3 * HOP_SECONDS
    job = four_cards["job"]
    assert (job["strategy"], job["bytes_per_step"]) == ("fsdp2", sent)
    assert job["tokens_per_second_per_gpu_high"] == pytest.approx(1024 / seconds)
    assert job["tokens_per_second_per_gpu_low"] == pytest.approx(1024 / (seconds + 1024 / 4000))


def test_the_table_has_every_strategy_up_to_1024_gpus(four_cards):
    rows = {(row["gpus"], row["strategy"]): row for row in four_cards["scaling"]}
    sizes = [2**power for power in range(1, 11)]
    wanted = {(n, strategy) for n in sizes for strategy in ("ddp", "fsdp2", "hybrid") if n > 8 or strategy != "hybrid"}
    assert rows.keys() == wanted | {(1, "plain")}
    assert rows[4, "fsdp2"] == four_cards["job"]
    assert rows[1024, "hybrid"]["peak_bytes"] == rows[8, "fsdp2"]["peak_bytes"] < rows[8, "ddp"]["peak_bytes"]


def test_a_plan_is_labelled_and_ends_with_a_better_command(four_cards):
    assert (four_cards["estimate"], four_cards["not_traced"]) == (True, [])
    assert four_cards["text"].startswith("Estimates")
    assert codes(four_cards) == ["link_bound"]
    assert four_cards["text"].splitlines()[-1] == four_cards["command"]
    options = parse_options(shlex.split(four_cards["command"])[2:])
    assert (options.strategy, options.devices, options.seq_length) == ("ddp", 4, 1024)


def test_the_largest_batch_fits_and_one_more_row_does_not(four_cards):
    job = "--model microsoft/Phi-3-mini-4k-instruct --dtype bfloat16 --seq-length 1024 --lora-targets o_proj"
    estimate, options = estimate_for(f"{job} --simulate-world-size 4")
    largest = four_cards["job"]["largest_mbs"]
    estimate.add(largest, largest + 1)
    fitting, beyond = (1.05 * sum(estimate.peak_of(options)(rows).values()) / 2**30 for rows in (largest, largest + 1))
    assert fitting <= 23.6 - 1.5 < beyond


@pytest.mark.parametrize("flags", ["--gradient-checkpointing --gpu-memory 12", "--lora-dropout 0.1 --gpu-memory 30"])
def test_a_row_of_another_layout_has_the_largest_batch_of_that_layouts_own_plan_where_the_mlp_is_tiled(flags):
    pytest.importorskip("triton")
    job = "--model meta-llama/Llama-3.1-8B --fixed-num-hidden-layers 2 --lora-targets up_proj --seq-length 8192"
    job += f" --kernels fused --gpu h100 {flags}"
    [derived] = [row for row in planned(f"{job} --gpus 2 --strategy fsdp2")["scaling"] if row["gpus"] == 1]
    assert derived["largest_mbs"] == planned(job)["job"]["largest_mbs"] > 2


def test_a_plan_of_schema_1_keeps_its_keys_and_can_be_printed(four_cards):
    sample = json.loads((ROOT / "tests/formats/plan-1.json").read_text())
    assert missing_keys(sample, four_cards) == []
    assert describe(sample).endswith(sample["command"])


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--mbs 64 --seq-length 2048 --gpu-memory 2.5", {"mbs": 32, "grad_acc_steps": 2, "devices": 1}),
        ("--model lmsys/vicuna-13b-v1.5 --gpu a10 --mbs 64", {"devices": 2, "strategy": "fsdp2", "mbs": 4}),
        ("--model lmsys/vicuna-13b-v1.5 --gpu a10 --gpus 2 --no-reshard-after-forward", {"devices": 2}),
        ("--gpu-memory 0.5", None),
    ],
)
def test_a_job_that_does_not_fit_gets_one_that_does(flags, wanted, model):
    result = planned(f"--model {model} --lora-targets q_proj {flags}")
    assert not result["job"]["fits"]
    if wanted is None:
        assert (result["command"], "--gradient-checkpointing" in result["advice"]) == (None, True)
    else:
        assert wanted.items() <= vars(parse_options(shlex.split(result["command"])[2:])).items()


def test_micro_batches_are_merged_where_each_gathers_again():
    result = planned("--model lmsys/vicuna-13b-v1.5 --lora-targets q_proj --gpu a10 --gpus 2 --grad-acc-steps 4")
    assert result["job"]["fits"]
    assert "--mbs 4 --device" in result["command"]


def test_a_recommended_accumulation_leaves_room_for_its_gradients():
    job = "--model meta-llama/Llama-3.1-8B --method full --seq-length 1024"
    first = planned(f"{job} --mbs 8 --gpu h100-nvl")
    options = parse_options(shlex.split(first["command"])[2:])
    assert first["job"]["largest_mbs"] >= 4 > options.mbs == 8 / options.grad_acc_steps
    split = estimated(f"{job} --dtype bfloat16 --mbs {options.mbs} --grad-acc-steps {options.grad_acc_steps}")
    assert 1.05 * sum(split.values()) / 2**30 < 93.1 - 0.75


def test_hybrid_rows_hold_the_partial_sums_of_a_full_fine_tune():
    job = "--model meta-llama/Llama-3.1-8B --dtype bfloat16 --method full --seq-length 512 --grad-acc-steps 2"
    rows = {(row["gpus"], row["strategy"]): row for row in planned(f"{job} --gpus 16")["scaling"]}
    for key, flags in {(64, "hybrid"): "64 --shard-size 8", (1024, "fsdp2"): "1024"}.items():
        traced = estimated(f"{job} --simulate-world-size {flags}")
        assert rows[key]["peak_bytes"] == pytest.approx(sum(traced.values()), 0.02)


def test_what_cannot_be_traced_is_named():
    result = planned("--model tiny --jit-backend inductor --kernels liger --lora-targets q_proj --gpus 16")
    assert result["not_traced"] == ["--jit-backend inductor", "--kernels liger"]
    assert "NOT TRACED    --jit-backend inductor and --kernels liger" in result["text"]
    assert "--jit-backend inductor --kernels liger" in result["command"]
    assert result["command"].startswith("torchrun --nnodes=2 --nproc_per_node=8 --rdzv")
    assert "small_batch" in codes(result)


@pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
def test_the_fused_kernels_are_traced(model, monkeypatch):
    job = f"--model {model} --fixed-num-hidden-layers 9 --mbs 4 --seq-length 48 --kernels fused"
    traced = sum(estimated(job).values())
    # The interpreter holds tensors of its own, which a GPU would not.
    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", lambda *_, **__: None)
    assert traced == pytest.approx(really_allocated(job), 0.02)


def test_a_model_that_reads_its_tensors_is_refused(capfd):
    assert plan.main(["--model", "tiny", "--kernels", "sample_kernels:reads_values"]) == 2
    assert "Cannot trace tiny on fake tensors" in capfd.readouterr().err
    assert not torch.distributed.is_initialized()


def test_a_window_that_packing_would_lose_is_refused_as_in_a_run(tmp_path, capfd):
    small_config("phimoe", num_local_experts=4, sliding_window=8).save_pretrained(tmp_path)
    assert plan.main(f"--model {tmp_path} --packing --seq-length 32".split()) == 2
    assert "window only as a mask" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu tpu", "invalid choice"),
        ("--gpus 4 --devices 2", "disagree"),
        ("--gpus 12", "do not fill nodes of 8"),
        ("--gpus 4 --shard-size 3", "does not divide"),
        ("--link-speed 0", "not a number"),
        ("--mfu 40", "below 1"),
        ("--mfu 0.4 --one-gpu-rate 100", "not allowed with"),
        ("--mbs 100000000000", "more rows than the limit"),
        ("--fixed-num-hidden-layers 1000000", "past the limit of 1,024"),
        ("--gpus 65528", "limit of 16,384 GPUs"),
        ("--device cpu", "is for GPUs"),
        ("--fp8 --gpu a100", "has no FP8"),
    ],
)
def test_bad_options_are_refused(flags, words, capsys):
    with pytest.raises(SystemExit) as stop:
        plan.main(flags.split())
    assert (stop.value.code, words in capsys.readouterr().err) == (2, True)
    with pytest.raises(InputError, match=words):
        plan.read_arguments(flags.split())
    assert capsys.readouterr() == ("", "")


@given(st.sampled_from([1, 2, 4, 8, 16]), st.sampled_from([1, 2, 8, 32]), st.sampled_from(["all_gather", "all_reduce"]))
def test_rings_that_leave_a_node_share_its_network(shards, replicas, kind):
    ranks = np.arange(shards * replicas).reshape(replicas, shards)
    rings = ranks if kind == "all_gather" else ranks.T
    leaving = sum(
        rank // 8 == 0 and after // 8 != 0
        for ring in rings
        for rank, after in zip(ring, np.roll(ring, -1), strict=True)
    )
    one = Collective(kind, rings.shape[1], 1e15)
    job = Options(strategy="fsdp2", devices=ranks.size, shard_size=shards)
    assert Links(8, 100.0, 40.0).seconds([one], job) == pytest.approx(one.sent / (40 / leaving if leaving else 100))


@pytest.mark.parametrize(("length", "measured_gib"), [(32768, 25.88), (131072, 57.49)])
def test_long_rows_peak_in_attentions_backward_pass_as_they_did_on_an_h100(length, measured_gib):
    pytest.importorskip("triton")
    flags = f"--model meta-llama/Llama-3.1-8B --seq-length {length} --kernels fused --gradient-checkpointing"
    own, job = plan.read_arguments(flags.split())
    peak = plan.planner.make_planner(own, job, {"warnings": []}).memory(job)["peak_bytes"]
    assert peak / 2**30 == pytest.approx(measured_gib, rel=0.01)
