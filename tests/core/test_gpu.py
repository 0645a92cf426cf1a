import itertools
import subprocess
import sys

import pytest
import torch
from harness import SCRIPT, built
from reference import GEMMA4, MIXTURES, QWEN3_5, ROWS, small_config, write_rows

from peftbench.core.parallel.links import time_collective
from peftbench.core.parallel.sharding import reduce_in_slices
from peftbench.core.parallel.traffic import Collective
from peftbench.core.steps import forward_backward

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp2"])
@pytest.mark.parametrize("more", ["", "--gradient-checkpointing --loss chunked"])
@pytest.mark.parametrize("backend", ["eager", "inductor", "thunder", "thunder+jit"])
def test_every_backend_passes_the_check(backend, more, strategy, llama, bench):
    result = bench(
        f"--device cuda --model {llama} --mbs 2 --check --jit-backend {backend} --strategy {strategy} {more}"
    )
    assert result["exit"] == 0, result["error"]
    assert (result["compile"]["fallbacks"], result["compile"]["recompiles_while_timed"]) == ([], 0)
    assert "thunder" not in backend or "sdpa" in result["compile"]["executors"]


def test_thunders_cudnn_executor_passes_the_check(llama, bench):
    pytest.importorskip("cudnn")
    result = bench(f"--device cuda --model {llama} --mbs 2 --check --jit-backend thunder --thunder-executors cudnn")
    assert result["exit"] == 0, result["error"]
    assert "cudnn" in result["compile"]["executors"]


def test_the_peak_leaves_out_the_check_and_falls_with_checkpointing(bench):
    def memory(flags):
        return bench(f"--device cuda --mbs 16 --seq-length 1024 --fixed-num-hidden-layers 8 {flags}")["memory"]

    plain, checked, recomputed = memory(""), memory("--check"), memory("--gradient-checkpointing")
    assert checked["peak_allocated_bytes"] == pytest.approx(plain["peak_allocated_bytes"], 0.01)
    assert recomputed["by_component"]["activations_bytes"] < plain["by_component"]["activations_bytes"]
    assert 16 * 1024 * 256 * 4 < plain["by_component"]["activations_bytes"] < plain["peak_reserved_bytes"]  # Logits.


def test_out_of_device_memory_gives_status_3(bench):
    result = bench("--device cuda --kernels sample_kernels:out_of_memory")
    assert (result["exit"], result["status"]) == (3, "oom")
    assert f"of {torch.cuda.get_device_properties().total_memory / 2**30:.2f} GiB" in result["error"]


def test_eager_warms_up_varying_lengths_without_changing_the_batches(bench):
    on_gpu, on_cpu = (bench(f"--device {device} --var-seq-length") for device in ("cuda", "cpu"))
    assert on_gpu["timing"]["length_warmup_seconds"] > 0
    assert [step["tokens"] for step in on_gpu["steps"]] == [step["tokens"] for step in on_cpu["steps"]]


@pytest.mark.parametrize("more", ["", "--strategy ddp", "--strategy fsdp2 --gradient-checkpointing", "--forward-only"])
def test_the_fused_kernels_pass_the_check(more, llama, bench):
    result = bench(f"--device cuda --model {llama} --mbs 2 --check --kernels fused {more}")
    assert result["exit"] == 0, result["error"]


@pytest.mark.parametrize(
    "recipe", ["--kernels fused", "--gradient-checkpointing", "--jit-backend inductor", "--forward-only"]
)
def test_a_cuda_graph_trains_as_the_plain_step_does(recipe, llama, rows_file, bench):
    job = f"--device cuda --dtype float32 --model {llama} --dataset {rows_file} --grad-acc-steps 3 --lr 1e-3 {recipe}"
    plain, graphed = (bench(f"{job} --max-steps 8 {more}") for more in ("", "--cuda-graphs"))
    assert graphed["exit"] == 0, graphed["error"]
    for key in ("loss", "grad_norm"):
        assert [s[key] for s in graphed["steps"]] == pytest.approx([s[key] for s in plain["steps"]], 1e-3)


def test_a_cuda_graph_does_not_hide_the_peak(bench):
    job = "--device cuda --mbs 64 --seq-length 1024 --fixed-num-hidden-layers 16"
    plain, graphed = (bench(f"{job} {more}")["memory"] for more in ("", "--cuda-graphs"))
    assert graphed["peak_allocated_bytes"] == pytest.approx(plain["peak_allocated_bytes"], 0.1)


def test_fast_picks_the_fused_kernels_only_where_they_suit(bench):
    config = bench("--device cuda --fast")["config"]
    assert (config["kernels"], config["cuda_graphs"]) == ("fused", True)
    config = bench("--device cuda --fast --var-seq-length")["config"]
    assert (config["kernels"], config["cuda_graphs"]) == ("fused", False)


@pytest.mark.parametrize(
    "flags", ["--gradient-checkpointing", "--method qlora", "--method qlora --gradient-checkpointing --packing"]
)
def test_fast_keeps_the_fused_kernels_and_the_graph_for_everyday_recipes(flags, llama, bench):
    job = f"--device cuda --model {llama} --mbs 2 --lr 1e-3 --max-steps 6 {flags}"
    fast, stock = bench(f"{job} --fast --check"), bench(job)
    assert fast["exit"] == 0, fast["error"]
    assert (fast["config"]["cuda_graphs"], fast["model"]["kernel_changes"][0]) == (True, "blocks 0-1: fused")
    assert [step["loss"] for step in fast["steps"]] == pytest.approx([step["loss"] for step in stock["steps"]], 1e-2)


@pytest.mark.parametrize("kernels", ["stock", "fused"])
def test_dropout_draws_anew_in_each_replay_and_alike_in_a_checkpoints_two_passes(kernels, llama, tmp_path, bench):
    rows = write_rows(tmp_path / "one.jsonl", ROWS[:1])
    job = f"--device cuda --dtype float32 --model {llama} --dataset {rows} --kernels {kernels} --lora-dropout 0.5"
    job += " --lr 0 --max-steps 6"
    plain, graphed = (
        [step["grad_norm"] for step in bench(f"{job} {more}")["steps"]]
        for more in ("", "--cuda-graphs --gradient-checkpointing")
    )
    assert graphed == pytest.approx(plain, 1e-4)
    assert min(abs(one / other - 1) for one, other in itertools.pairwise(graphed)) > 2e-4


@pytest.mark.parametrize("more", ["", "--fast"])
def test_liger_passes_the_check(more, llama):
    pytest.importorskip("liger_kernel")
    command = [sys.executable, SCRIPT, *f"--model {llama} --kernels liger --check --max-steps 4 {more}".split()]
    done = subprocess.run(command, capture_output=True, text=True)  # Liger patches transformers for good.
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "flags",
    ["--cpu-offload", "--cpu-offload --method full", "--no-reshard-after-forward", "--cpu-offload --kernels fused"],
)
def test_offloading_and_not_resharding_pass_the_check(flags, llama, bench):
    result = bench(f"--device cuda --model {llama} --mbs 2 --grad-acc-steps 2 --check {flags}")
    assert result["exit"] == 0, result["error"]
    assert (result["memory"]["by_component"]["optimizer_bytes"] == 0) == ("offload" in flags)


@pytest.mark.parametrize(
    "more", ["", "--shard-size 4", "--cpu-offload", "--jit-backend inductor", "--fast", "--fast --keep-gathered 0"]
)
def test_a_simulated_rank_has_finite_gradients(more, bench):
    result = bench(f"--device cuda --simulate-world-size 8 {more}")
    assert result["exit"] == 0, result["error"]
    assert all(step["grad_norm"] > 0 for step in result["steps"])


def test_ddps_float32_hook_keeps_the_gradients_of_one_rank(llama):
    found = []
    for hooked in (False, True):
        with built(f"--device cuda --model {llama} --strategy ddp --sdpa-backend math") as (trainer, data, world):
            if hooked:
                trainer.root.register_comm_hook(None, reduce_in_slices(torch.float32, world.device))
            forward_backward(trainer, next(data.step(0, world)), True, data.options)
            found.append([weight.grad.clone() for weight in trainer.trainable().values()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "flags",
    [
        "--method full --strategy fsdp2",
        "--jit-backend inductor --compile-scope model",
        "--sdpa-backend flash",
        "--sdpa-backend cudnn",
        "--attn-implementation eager",
        "--attn-implementation flex_attention",
        "--kernels fused --gradient-checkpointing --cuda-graphs",
    ],
)
def test_the_rarer_recipes_pass_the_check(flags, llama, bench):
    result = bench(f"--device cuda --model {llama} --mbs 2 --check {flags}")
    assert result["exit"] == 0, result["error"]


@pytest.mark.parametrize("feature", ["--packing", "--method qlora", "--activation-offload"])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--jit-backend inductor --gradient-checkpointing --loss chunked",
        "--jit-backend thunder",
        "--jit-backend thunder+jit",
        "--kernels fused",
        "--strategy fsdp2 --gradient-checkpointing",
        "--strategy ddp",
    ],
)
def test_packing_qlora_and_offloading_pass_the_check(flags, feature, llama, bench):
    result = bench(f"--device cuda --model {llama} --mbs 2 --seq-length 96 --check {feature} {flags}")
    assert result["exit"] == 0, result["error"]
    assert (result["compile"]["fallbacks"], result["compile"]["recompiles_while_timed"]) == ([], 0)
    assert "offload" not in feature or result["memory"]["offloaded_bytes"] > 0


@pytest.mark.parametrize(
    "more", ["", "--cuda-graphs", "--strategy fsdp2 --gradient-checkpointing", "--sdpa-backend cudnn"]
)
def test_the_fused_kernels_keep_a_sliding_window(more, tmp_path, bench):
    small_config("mistral", sliding_window=8).save_pretrained(tmp_path)
    result = bench(f"--device cuda --model {tmp_path} --mbs 2 --seq-length 256 --check --kernels fused {more}")
    assert result["exit"] == 0, result["error"]


@pytest.mark.parametrize(
    ("family", "changes", "flags"),
    [
        ("phi3", {"sliding_window": 8}, ""),
        ("phi3", {"sliding_window": 8}, "--kernels fused"),
        ("gemma2", {"head_dim": 16, "sliding_window": 8}, "--attn-implementation flex_attention"),
        ("mixtral", {}, ""),
        ("qwen3_5_text", QWEN3_5, ""),
        ("gemma4_text", GEMMA4 | {"global_head_dim": 512, "initializer_range": 0.02}, ""),
    ],
)
def test_other_families_pack(family, changes, flags, tmp_path, bench):
    small_config(family, **changes).save_pretrained(tmp_path)
    result = bench(f"--device cuda --model {tmp_path} --mbs 2 --seq-length 256 --check --packing {flags}")
    assert result["exit"] == 0, result["error"]


@pytest.mark.parametrize(
    "flags",
    [
        "--fast --packing",
        "--method qlora --cuda-graphs",
        "--cpu-offload --lora-dropout 0.1",
        "--fast --lora-dropout 0.3",
    ],
)
def test_a_run_resumes_on_a_gpu(flags, llama, tmp_path, bench):
    job = f"--device cuda --model {llama} --lr 1e-3 --max-steps 8 {flags}"
    unbroken, resumed = (
        bench(f"{job} --save-dir {tmp_path}/a --save-every 3"),
        bench(f"{job} --resume {tmp_path}/a/step-3"),
    )
    assert resumed["exit"] == 0, resumed["error"]
    assert [s["loss"] for s in resumed["steps"]] == pytest.approx([s["loss"] for s in unbroken["steps"][3:]], 1e-3)


def test_offloading_lowers_the_peak(llama, bench):
    job = f"--device cuda --model {llama} --fixed-num-hidden-layers 12 --mbs 64 --seq-length 256"
    plain, offloaded = (bench(f"{job} {more}")["memory"] for more in ("", "--activation-offload"))
    assert plain["peak_allocated_bytes"] - offloaded["peak_allocated_bytes"] > offloaded["offloaded_bytes"] / 2


def test_a_cuda_graph_follows_the_documents_of_each_step(llama, bench):
    job = f"--device cuda --model {llama} --packing --mbs 2 --max-steps 8"
    plain, graphed = ([step["loss"] for step in bench(f"{job} {more}")["steps"]] for more in ("", "--cuda-graphs"))
    assert graphed == pytest.approx(plain, 1e-3)


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter", "all_reduce"])
def test_the_probe_times_nccl_at_the_wanted_size(kind):
    with built("--device cuda --strategy fsdp2") as (_, _, world):
        found = time_collective(Collective(kind, 1, 2**27), None, torch.bfloat16, world)
    assert found["probe_bytes"] == 2**27
    assert found["seconds"] > 0


WINDOWS = {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TODAYS_FAMILIES = {
    "qwen3_moe": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": WINDOWS | {"num_local_experts": 8},
    "gemma3_text": WINDOWS,
    "gemma4_text": WINDOWS | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    "gemma4_text with wide heads and experts": MIXTURES["gemma4_text"] | {"global_head_dim": 512},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": MIXTURES["qwen3_5_moe_text"],
}


@pytest.mark.parametrize("more", ["", "--packing --gradient-checkpointing", "--strategy fsdp2"])
@pytest.mark.parametrize("family", TODAYS_FAMILIES)
def test_fast_fuses_todays_families_and_passes_the_check(family, more, tmp_path, bench):
    changes = TODAYS_FAMILIES[family]
    small_config(family.split()[0], **changes, initializer_range=0.02).save_pretrained(tmp_path)
    targets = "--lora-targets dense-linear,experts" if any("experts" in name for name in changes) else ""
    result = bench(f"--device cuda --model {tmp_path} --seq-length 128 --mbs 2 --fast --check {targets} {more}")
    assert result["exit"] == 0, result["error"]
    assert (result["config"]["kernels"], result["config"]["cuda_graphs"]) == ("fused", True)


@pytest.mark.parametrize("flags", ["--fp8", "--method qlora --lora-dropout 0.1", "--var-seq-length"])
def test_fused_linear_attention_passes_the_check_in_other_recipes(flags, tmp_path, bench):
    heads = {"linear_num_value_heads": 16, "initializer_range": 0.02}
    small_config("qwen3_5_text", **QWEN3_5 | heads).save_pretrained(tmp_path)
    result = bench(f"--device cuda --model {tmp_path} --seq-length 128 --mbs 2 --fast --check {flags}")
    assert (result["exit"], result["config"]["kernels"]) == (0, "fused"), result["error"]


@pytest.mark.parametrize("backend", ["inductor", "thunder"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "gemma4_text", "qwen3_5_text"])
def test_todays_families_pass_the_check_under_the_compilers(family, backend, tmp_path, bench):
    changes = TODAYS_FAMILIES[family]
    experts = changes.get("num_experts") or changes.get("num_local_experts")
    all_chosen = {"num_experts_per_tok": experts} if experts else {}  # Otherwise rounding changes some tokens' experts.
    small_config(family, **changes | all_chosen, initializer_range=0.02).save_pretrained(tmp_path)
    targets = "--lora-targets q_proj,v_proj,experts" if experts else ""
    result = bench(f"--device cuda --model {tmp_path} --seq-length 128 --jit-backend {backend} --check {targets}")
    assert result["exit"] == 0, result["error"]


@pytest.mark.parametrize(
    "flags",
    [
        "--lora-rank 256",
        "--lora-rank 128 --lora-dropout 0.1 --method qlora",
        "--adapter-dtype float32 --autocast --modules-to-save lm_head,embed_tokens",
        "--gradient-checkpointing --keep-attention --checkpoint-blocks 1",
        "--gradient-checkpointing --keep-attention --keep-attention-blocks 1",
        "--gradient-checkpointing --keep-attention --packing",
    ],
)
def test_everyday_recipes_keep_the_fused_kernels_and_their_graph(flags, llama, bench):
    result = bench(f"--device cuda --model {llama} --seq-length 256 --fast --check {flags}")
    assert (result["exit"], result["config"]["kernels"], result["config"]["cuda_graphs"]) == (0, "fused", True), result[
        "error"
    ]


def test_fast_keeps_attention_on_long_rows_and_trains_as_it_does_without(bench, monkeypatch):
    monkeypatch.setattr("peftbench.core.fast.UNSHARED_CARD", 0)  # Other tests may hold memory.
    job = "--device cuda --model tiny --seq-length 20000 --gradient-checkpointing --fast --max-steps 5"
    kept, lean = bench(job), bench(f"{job} --no-keep-attention")  # The MLP takes three tiles.
    assert (kept["exit"], kept["fast_extras"], kept["config"]["cuda_graphs"]) == (0, ["keep_attention"], True)
    assert (lean["exit"], lean["fast_extras"], lean["config"]["keep_attention"]) == (0, [], False)
    for key, tolerance in (("loss", 1e-3), ("grad_norm", 0.05)):
        assert [step[key] for step in kept["steps"]] == pytest.approx([step[key] for step in lean["steps"]], tolerance)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--method qlora --gradient-checkpointing",
        "--lora-rank 128 --packing",
        "--lora-rank 64 --lora-dropout 0.05 --method qlora",
        "--adapter-dtype float32 --autocast --lora-dropout 0.05",
    ],
)
def test_batches_that_are_large_enough_for_hoppers_matmuls_pass_the_check(flags, llama, bench):
    result = bench(f"--device cuda --model {llama} --mbs 5 --seq-length 250 --fast --check {flags}")
    assert (result["exit"], result["config"]["cuda_graphs"]) == (0, True), result["error"]
