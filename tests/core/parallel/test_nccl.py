"""Real NCCL ranks on one GPU. Each is told that it is a node of its own, so they meet over loopback sockets."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from harness import SCRIPT
from reference import MIXTURES, small_config

from peftbench.addons import checkpoint

pytestmark = pytest.mark.gpu
JOB = "--device cuda --seq-length 64 --max-steps 4"
SHARED_GPU = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "INFO"}


@contextlib.contextmanager
def ranks_running(flags, folder, size=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(size):
            place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            network = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NCCL_HOSTID": f"node{rank}"} | SHARED_GPU
            environment = os.environ | {name: str(value) for name, value in (place | network).items()}
            out, err = (stack.enter_context((folder / f"{kind}{rank}").open("w")) for kind in ("out", "err"))
            command = [sys.executable, SCRIPT, *f"{JOB} {flags} --output -".split()]
            ranks.append(subprocess.Popen(command, env=environment, stdout=out, stderr=err))
            stack.callback(ranks[-1].kill)
        yield ranks


def result_of(ranks, folder):
    exits = [rank.wait(240) for rank in ranks]
    log = "".join(line for line in (folder / "err0").open() if "NCCL INFO" not in line)
    assert (folder / "out0").read_text(), log[-3000:]
    return json.loads((folder / "out0").read_text()) | {"exits": exits}


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (2, "--strategy ddp --fast"),
        (2, "--strategy fsdp2"),
        (2, "--strategy fsdp2 --jit-backend inductor --keep-gathered 1"),
        (2, "--strategy ddp --jit-backend thunder --thunder-executors sdpa,torch"),
        (2, "--strategy fsdp2 --method qlora --fast --keep-gathered 0"),
        (4, "--strategy fsdp2 --shard-size 2 --fast --keep-gathered 0 --mbs 16"),  # Enough for Hopper's matmuls.
    ],
)
def test_ranks_pass_the_check_and_print_only_json(size, flags, llama, tmp_path):
    with ranks_running(f"--model {llama} --check {flags}", tmp_path, size) as ranks:
        result = result_of(ranks, tmp_path)
    assert (result["exits"], result["check"]["passed"]) == ([0] * size, True), result["error"]


def test_qwen3_5s_mixture_passes_the_check_sharded_and_packed(tmp_path):
    small_config("qwen3_5_moe_text", **MIXTURES["qwen3_5_moe_text"], initializer_range=0.02).save_pretrained(tmp_path)
    flags = f"--model {tmp_path} --lora-targets dense-linear,experts --strategy fsdp2 --fast --packing --check"
    with ranks_running(f"{flags} --keep-gathered 0", tmp_path) as ranks:
        result = result_of(ranks, tmp_path)
    assert (result["exits"], result["config"]["kernels"]) == ([0, 0], "fused"), result["error"]


def test_sigterm_to_one_rank_saves_the_step_and_one_rank_goes_on(llama, tmp_path, bench):
    saves = tmp_path / "saves"
    job = f"--model {llama} --strategy fsdp2 --save-dir {saves} --resume {saves}"
    with ranks_running(f"{job} --max-steps 100000 --save-every 5", tmp_path) as ranks:
        while not list(saves.glob("step-*")) and ranks[0].poll() is None:
            time.sleep(0.1)
        ranks[1].terminate()
        result = result_of(ranks, tmp_path)
    done = len(result["steps"])
    assert (result["status"], checkpoint.newest(saves).step) == ("interrupted", done)
    resumed = bench(f"{JOB} {job} --grad-acc-steps 2 --max-steps {done + 3}")
    assert (resumed["exit"], len(resumed["steps"])) == (0, 3), resumed["error"]


@pytest.mark.parametrize(
    ("size", "layout", "flags"),
    [
        (2, "--keep-gathered 1", "--max-grad-norm 0.3 --lr-scheduler cosine"),
        (4, "--shard-size 2", "--grad-acc-steps 2"),
    ],
)
def test_a_graph_of_sharded_ranks_trains_as_one_rank_does_without_it(
    size, layout, flags, llama, rows_file, tmp_path, bench
):
    job = f"--model {llama} --load-weights --dataset {rows_file} --kernels fused --lr 3e-3 --max-steps 12 {flags}"
    with ranks_running(f"{job} {layout} --cuda-graphs --profile {tmp_path / 'profile'}", tmp_path, size) as ranks:
        wanted = bench(f"{JOB} {job} --mbs {size}")["steps"]
        untrained = bench(f"{JOB} {job} --mbs {size} --lr 0")["steps"]
        result = result_of(ranks, tmp_path)
    assert result["exits"] == [0] * size, result["error"]
    for key, tolerance in (("loss", 0.01), ("grad_norm", 0.1)):
        assert [step[key] for step in result["steps"]] == pytest.approx([step[key] for step in wanted], rel=tolerance)
    assert untrained[-1]["loss"] != pytest.approx(wanted[-1]["loss"], rel=0.02)
    assert result["profile"]["device"]["communication_exposed_seconds"] > 0


@pytest.mark.parametrize(
    "flags", ["--kernels fused --lr 3e-3 --max-grad-norm 0.3", "--method full --dtype float32 --lr 1e-3"]
)
def test_a_graph_of_ddp_ranks_trains_as_one_rank_does_without_it(flags, llama, rows_file, tmp_path, bench):
    job = f"--model {llama} --load-weights --dataset {rows_file} --grad-acc-steps 2 --max-steps 8 {flags}"
    with ranks_running(f"{job} --strategy ddp --cuda-graphs --profile {tmp_path / 'profile'}", tmp_path) as ranks:
        wanted = bench(f"{JOB} {job} --mbs 2")["steps"]
        untrained = bench(f"{JOB} {job} --mbs 2 --lr 0")["steps"]
        result = result_of(ranks, tmp_path)
    assert result["exits"] == [0, 0], result["error"]
    for key, tolerance in (("loss", 0.01), ("grad_norm", 0.1)):
        assert [step[key] for step in result["steps"]] == pytest.approx([step[key] for step in wanted], rel=tolerance)
    assert untrained[-1]["loss"] != pytest.approx(wanted[-1]["loss"], rel=0.02)
    assert result["profile"]["device"]["communication_exposed_seconds"] > 0


def test_fast_keeps_blocks_gathered_through_a_check_a_save_and_a_resumed_profile(llama, rows_file, tmp_path):
    saves = tmp_path / "saves"
    job = f"--model {llama} --load-weights --dataset {rows_file} --fast --save-dir {saves} --resume {saves}"
    for more in ("--check", f"--max-steps 8 --profile {tmp_path / 'profile'}"):
        with ranks_running(f"{job} {more}", tmp_path) as ranks:
            result = result_of(ranks, tmp_path)
        assert (result["exits"], result["fast_extras"]) == ([0, 0], ["keep_gathered"]), result["error"]
        assert (result["config"]["cuda_graphs"], len(result["steps"])) == (True, 4)
        assert f"--keep-gathered {result['model']['layers']}" in result["command"]
    assert f"--resume {saves / 'step-4'}" in result["command"]


@pytest.mark.parametrize(("sent", "words"), [(signal.SIGKILL, "Killed"), (signal.SIGSTOP, "Stalled")])
def test_a_rank_that_dies_or_stalls_in_a_graph_is_named_by_the_other(sent, words, llama, tmp_path):
    saves = tmp_path / "saves"
    job = f"--model {llama} --fast --max-steps 100000 --save-dir {saves} --save-every 100 --stall-timeout 20"
    with ranks_running(f"{job} --keep-gathered 0", tmp_path) as ranks:
        while not list(saves.glob("step-*")) and ranks[0].poll() is None:
            time.sleep(0.1)
        ranks[1].send_signal(sent)
        result = result_of(ranks[:1], tmp_path)
    assert (result["failed_rank"], words in result["error"]) == (1, True), result["error"]
