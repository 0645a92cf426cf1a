import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import time

import forked
import psutil
import pytest
import torch
from harness import BACKENDS, INTERPRETED, ROOT, SCRIPT, first_step
from reference import assert_matches_stock, small_config
from torch.distributed import run as torchrun

from peftbench.core.signals import SAME_PRESS_SECONDS

STRATEGIES = ["ddp", "fsdp2"]
MATRIX = [
    f"--strategy {strategy} --jit-backend {backend} {checkpointing}".strip()
    for backend, strategy, checkpointing in itertools.product(BACKENDS, STRATEGIES, ["", "--gradient-checkpointing"])
    if "thunder" not in backend or (strategy == "fsdp2") == bool(checkpointing)  # Thunder caches nothing.
]
MATRIX += [f"--no-reshard-after-forward --jit-backend {backend}" for backend in BACKENDS[1:3]]
OTHERS = [
    "--strategy ddp --method full --loss chunked",
    "--strategy fsdp2 --method full --loss chunked",
    "--strategy fsdp2 --method full",
    "--strategy fsdp2 --var-seq-length",
    *["--strategy ddp --kernels fused"] * INTERPRETED,
    *["--strategy fsdp2 --kernels fused --gradient-checkpointing"] * INTERPRETED,
    *["--no-reshard-after-forward --kernels fused"] * INTERPRETED,
    "--strategy fsdp2 --fast",
]
WITH_KERNELS = os.environ | {"PYTHONPATH": str(ROOT / "tests/helpers")}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, llama, tied, rows_file):
    job = f"--load-weights --dataset {rows_file} --seq-length 40"
    few = " --lora-targets k_proj"  # Thunder is slow on adapters; inductor has all-linear in its cache.
    cases = {flags: f"--model {llama} {job} --mbs 4 {flags}" + few * ("thunder" in flags) for flags in MATRIX}
    cases |= {flags: f"--model {tied} {job} --mbs 2 --grad-acc-steps 2 {flags}" for flags in OTHERS[:-1]}
    cases[OTHERS[-1]] = f"--model {llama} {job} --mbs 4 {OTHERS[-1]}"
    for strategy, method, steps in itertools.product(STRATEGIES, ["lora", "full"], [1, 4]):
        flags = f"--strategy {strategy} --method {method} --grad-acc-steps {steps} --mbs {4 // steps}"
        cases[strategy, method, steps] = f"--model {tied} --var-seq-length {flags}"
    return forked.on_ranks(
        2, tmp_path_factory.mktemp("ranks"), {key: (first_step, flags) for key, flags in cases.items()}
    )


@pytest.mark.parametrize("flags", MATRIX + OTHERS)
def test_two_ranks_match_stock_on_one_large_batch(flags, two_ranks, llama, tied):
    found = two_ranks[flags]
    targets = ["k_proj"] if "thunder" in flags else "all-linear"
    assert_matches_stock(found, tied if flags in OTHERS[:-1] else llama, targets=targets)
    assert found["compile"]["fallbacks"] == []
    norm = torch.cat([gradient.flatten() for gradient in found["gradients"].values()]).norm().item()
    assert found["grad_norm"] == pytest.approx(norm, 1e-4)
    if "checkpointing" in flags:
        plain = flags.removesuffix(" --gradient-checkpointing").replace("fsdp2", "ddp")
        assert found["saved_bytes"] < two_ranks[plain]["saved_bytes"] / 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_random_weights_and_batches_do_not_depend_on_the_ranks(strategy, method, two_ranks, tied):
    one = first_step(f"--model {tied} --var-seq-length --method {method} --mbs 8")
    two = two_ranks[strategy, method, 4]
    torch.testing.assert_close(two["weights"], one["weights"], rtol=0, atol=0)
    torch.testing.assert_close(two["gradients"], one["gradients"], rtol=1e-3, atol=1e-5)
    assert (two["tokens"], two["loss"]) == (one["tokens"], pytest.approx(one["loss"], 1e-5))


@pytest.mark.parametrize(
    ("strategy", "method", "times"),
    [("ddp", "lora", 1), ("ddp", "full", 1), ("fsdp2", "lora", 1), ("fsdp2", "full", 4)],
)
def test_gradients_are_reduced_once_a_step_unless_they_must_stay_sharded(strategy, method, times, two_ranks):
    once = two_ranks[strategy, method, 1]["reductions"]
    assert once > 0
    assert two_ranks[strategy, method, 4]["reductions"] == times * once


def test_eight_cpu_ranks_give_the_losses_of_one(tmp_path, bench):
    job = "--model tiny --seq-length 1024 --max-steps 10 --jit-backend eager --attn-implementation sdpa --device cpu"
    launcher = f"--standalone --local-addr=127.0.0.1 --nproc_per_node=8 {SCRIPT}"
    flags = f"{job} --strategy fsdp2 --devices 8 --mbs 1 --trust-remote-code --output {tmp_path}/8.json"
    process = forked.launch(8, tmp_path, functools.partial(torchrun.main, f"{launcher} {flags}".split()))
    done = forked.finish([process], tmp_path, timeout=900)
    assert done["exits"] == [0], done["stderr"][-3000:]
    eight, one = json.loads((tmp_path / "8.json").read_text()), bench(f"{job} --mbs 8")
    for key in ("loss", "grad_norm", "tokens"):
        assert [step[key] for step in eight["steps"]] == pytest.approx([step[key] for step in one["steps"]], 1e-4)
    seconds = sum(step["seconds"] for step in eight["steps"][2:])
    assert eight["throughput"]["tokens_per_second_per_gpu"] == pytest.approx(8 * 1024 / seconds)
    assert eight["memory"]["by_component"]["weights_bytes"] < one["memory"]["by_component"]["weights_bytes"] / 7
    assert done["stdout"].count("tokens/s/GPU") == 1


def test_devices_starts_the_ranks_and_the_slowest_sets_the_time():
    """The launcher and the ranks are new interpreters, as a user's are."""
    job = "--device cpu --devices 2 --seq-length 32 --output - --forward-only --strategy ddp --max-steps 4"
    command = [sys.executable, SCRIPT, *job.split(), "--kernels", "sample_kernels:slow_second_rank"]
    done = subprocess.run(command, env=WITH_KERNELS, capture_output=True, text=True, timeout=300)
    result = json.loads(done.stdout)
    assert (done.returncode, result["environment"]["world_size"]) == (0, 2)
    assert sum(step["seconds"] for step in result["steps"][2:]) >= 0.6


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_check_passes_on_two_ranks_in_bfloat16(strategy, tmp_path):
    adapters = "--adapter-dtype float32" * (strategy == "fsdp2")
    job = f"--check --strategy {strategy} --dtype bfloat16 {adapters} --grad-acc-steps 3 --max-steps 3"
    result = forked.run(2, tmp_path, job)
    assert (result["exits"], result["check"]["passed"]) == ([0, 0], True)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_check_passes_with_uneven_and_empty_shards(strategy, tied, tmp_path):
    result = forked.run(2, tmp_path, f"--check --strategy {strategy} --model {tied} --lora-rank 1 --max-steps 3")
    assert (result["exits"], result["check"]["passed"]) == ([0, 0], True)
    assert "FutureWarning" not in result["stderr"]


def start_two(folder, flags, **environment):
    return forked.launch(2, folder, forked.script(f"--devices 2 {flags}"), **environment)


def result_of(launcher, folder, **how):
    ended = forked.finish([launcher], folder, **how)
    assert ended["stdout"], ended
    return json.loads(ended["stdout"]) | ended


def test_out_of_memory_on_the_second_rank_is_reported_once_with_status_3(tmp_path):
    result = result_of(start_two(tmp_path, "--kernels sample_kernels:out_of_memory"), tmp_path)
    assert (result["exits"], result["status"]) == ([3], "oom")
    assert result["error"].startswith("Rank 1: Out of memory")
    assert result["stderr"].count("ERROR") == 1


@pytest.mark.parametrize(("kernels", "ranks"), [("killed", [1]), ("all_killed", [0, 1])])
def test_the_launcher_names_a_killed_rank_and_its_signal_and_leaves_no_process(kernels, ranks, tmp_path):
    process = start_two(tmp_path, f"--kernels sample_kernels:{kernels}")
    forked.wait_for("Building", process, tmp_path)
    children = psutil.Process(process.pid).children(recursive=True)
    result = result_of(process, tmp_path)
    err = result["stderr"]
    assert (result["exits"], result["status"], result["failed_rank"] in ranks) == ([1], "error", True)
    assert result["error"].startswith(f"Rank {result['failed_rank']}: Killed by SIGKILL")
    assert (err.count("ERROR"), err.count(result["error"]), err.count("Traceback")) == (1, 1, 0)
    assert [child.is_running() for child in children] == [False, False]


def test_ctrl_c_on_one_rank_stops_both_and_keeps_the_steps(tmp_path):
    result = forked.run(2, tmp_path, "--kernels sample_kernels:ctrl_c")
    assert (result["exits"], result["status"], len(result["steps"])) == ([130, 130], "interrupted", 7)


def test_ctrl_c_on_the_launcher_keeps_steps_that_outlast_torchruns_patience(tmp_path):
    slow = "--skip-iters 0 --grad-acc-steps 5 --kernels sample_kernels:slow_second_rank"
    process = start_two(tmp_path, f"{slow} --verbose", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1")
    forked.wait_for("the timed steps", process, tmp_path)
    time.sleep(1)
    os.kill(process.pid, signal.SIGINT)
    result = result_of(process, tmp_path, timeout=60)
    assert (result["exits"], result["status"]) == ([130], "interrupted")
    assert len(result["steps"]) >= 2


def test_a_second_ctrl_c_ends_the_ranks_at_once(tmp_path):
    endless = "--skip-iters 0 --grad-acc-steps 1000 --kernels sample_kernels:slow_second_rank"
    process = start_two(tmp_path, f"{endless} --verbose")
    forked.wait_for("the timed steps", process, tmp_path)
    ranks = psutil.Process(process.pid).children()
    time.sleep(1)
    os.kill(process.pid, signal.SIGINT)
    forked.wait_for("Ctrl-C again", process, tmp_path)
    time.sleep(2 * SAME_PRESS_SECONDS)
    os.kill(process.pid, signal.SIGINT)
    exits = forked.finish([process], tmp_path, timeout=60)["exits"]
    assert (exits, [rank.is_running() for rank in ranks]) == ([130], [False, False])


def test_a_tied_head_trains_under_fsdp2_on_one_rank_with_no_launcher(bench, tmp_path):
    small_config("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --method full --loss chunked --lr 1e-2"
    sharded, plain = bench(f"{job} --strategy fsdp2"), bench(job)
    assert [step["loss"] for step in sharded["steps"]] == pytest.approx([step["loss"] for step in plain["steps"]], 1e-4)
