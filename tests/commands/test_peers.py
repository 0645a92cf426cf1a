import copy
import importlib.util
import json
import os
import signal
import subprocess
import sys
import types
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import transformers
from harness import ROOT, options_for
from reference import QWEN3_5, small_config

from peftbench.commands import peer_batches, peer_worker, peers
from peftbench.commands.peers import judging, turns
from peftbench.commands.peers.text import contender_notes

SAMPLE = json.loads((ROOT / "tests/formats/peers-1.json").read_text())


def stand_in(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_contenders_do_the_same_work_and_a_broken_peer_is_listed(tmp_path, capfd, monkeypatch):
    monkeypatch.setitem(peers.RECIPES, "inductor", ["--loss", "chunked"])  # The same plumbing, with no compile.
    dies = stand_in(tmp_path / "dies", "exit 9")
    bare = stand_in(tmp_path / "bare", f'exec {sys.executable} -I -S "$@"')
    flags = "--device cpu --model tiny --mbs 2 --seq-length 16 --max-steps 5 --rounds 1 --output -"
    pythons = f"--python liger={dies} --python unsloth={bare} --python axolotl={bare}"
    status = peers.main(f"{flags} --only inductor,stock,liger,unsloth,axolotl {pythons}".split())
    out, err = capfd.readouterr()
    result = json.loads(out)
    contenders = result["contenders"]
    assert (status, result["status"]) == (1, "error")
    statuses = {name: entry["status"] for name, entry in contenders.items()}
    assert statuses == {"stock": "ok", "liger": "failed", "unsloth": "absent", "axolotl": "absent", "inductor": "ok"}
    assert "liger: Its process ended with status 9" in err
    [stock] = contenders["stock"]["turns"]
    [ours] = contenders["inductor"]["turns"]
    assert ours["losses"][0] == pytest.approx(stock["losses"][0], 1e-6)
    assert ours["losses"] == pytest.approx(stock["losses"], 1e-4)  # Each batch is the same; the adapters differ.
    assert contenders["stock"]["tokens_per_second"] == pytest.approx(2 * 2 * 16 / stock["seconds"])
    assert result["matmul"]["flops_per_second"] > 0
    assert SAMPLE.keys() <= result.keys()
    assert SAMPLE["contenders"]["stock"]["turns"][0].keys() <= stock.keys()


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])  # One has no SDPA, and peft renames the other's targets.
def test_stock_peft_gets_the_same_adapters_on_the_experts(family, tmp_path):
    small_config(family, num_local_experts=4, head_dim=16).save_pretrained(tmp_path / "shape")
    flags = f"--device cpu --model {tmp_path}/shape --lora-targets q_proj,experts --seq-length 8 --max-steps 4"
    _, job = peers.parse(flags.split())
    model = peers.write_job(job, tmp_path)
    for_worker = json.loads((tmp_path / "job.json").read_text())
    peer_worker.write_checkpoint(for_worker)
    turn = peer_worker.take_turn(for_worker, "stock")
    q_proj, gate_up, down = 64 + 64, 64 + 256, 128 + 64
    assert turn["parameters_trainable"] == model["parameters_trainable"] == 2 * 16 * (q_proj + 4 * (gate_up + down))


def job_on_disk(folder, flags):
    _, job = peers.parse(f"--device cpu --max-steps 4 {flags}".split())
    peers.write_job(job, folder)
    for_worker = json.loads((folder / "job.json").read_text())
    peer_worker.write_checkpoint(for_worker)
    return for_worker


@pytest.mark.parametrize("flags", ["--packing", "--method qlora"])
def test_stock_follows_our_losses_packed_and_in_four_bits(flags, tmp_path):
    small_config("llama", intermediate_size=128, initializer_range=0.2).save_pretrained(tmp_path / "shape")
    job = job_on_disk(tmp_path, f"--model {tmp_path}/shape --mbs 2 --seq-length 32 --lr 0 {flags}")
    job["recipes"]["eager"] = []
    stock, ours = (peer_worker.take_turn(job, name) for name in ("stock", "eager"))
    assert stock["losses"] == pytest.approx(ours["losses"], 1e-5)
    entry = peers.judge([stock | {"status": "ok"}], None, options_for("--lr 0"), stock)
    assert entry["status"] == "ok"
    if job["packing"]:
        labels, positions = (np.load(job[name])[-1] for name in ("labels", "positions"))
        starts_of_documents = (positions[:, :-1] == 0) & (labels[:, 1:] >= 0)
        tokens = (labels >= 0)[:, 1:].sum() + starts_of_documents.sum()
        assert entry["tokens_per_second"] == pytest.approx(tokens / stock["seconds"])
    else:
        assert stock["layers_in_4_bits"] == 2 * 7


def test_a_peer_whose_documents_see_each_other_is_found_out(tmp_path):
    job = job_on_disk(tmp_path, "--model tiny --mbs 2 --seq-length 32 --packing")
    model, _ = peer_worker.stock(job)

    def without_boundaries(position_ids, **inputs):
        return model(**inputs)

    leaks = [peer_batches.leak_between_documents(one, job) for one in (model, without_boundaries)]
    assert leaks[0] == 0
    assert leaks[1] > peers.FIRST_LOSS_TOLERANCE


def test_unsloth_gets_its_own_checkpointing_and_one_row_with_its_lengths(tmp_path, monkeypatch):
    job = job_on_disk(tmp_path, "--model tiny --mbs 2 --seq-length 32 --packing --gradient-checkpointing")
    library = MagicMock()
    library.FastLanguageModel.from_pretrained.side_effect = KeyboardInterrupt
    monkeypatch.setitem(sys.modules, "unsloth", library)
    for name, kind in {"unsloth": True, "unsloth-offload": "unsloth"}.items():
        with pytest.raises(KeyboardInterrupt):
            peer_worker.take_turn(job, name)
        settings = library.FastLanguageModel.from_pretrained.call_args.kwargs
        assert (settings["use_gradient_checkpointing"], settings["max_seq_length"]) == (kind, 64)
    batch = peer_batches.read_batches(peer_worker.job_for("unsloth", job))[0]
    positions = [position for length in batch["packed_seq_lengths"].tolist() for position in range(length)]
    assert batch["position_ids"].tolist() == [positions]


def test_the_shared_checkpoint_carries_the_routing_skew(tmp_path):
    sizes = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "vocab_size": 4096}
    small_config("qwen3_moe", **sizes).save_pretrained(tmp_path / "shape")
    flags = f"--model {tmp_path}/shape --lora-targets q_proj,experts --seq-length 8"
    loads = {}
    for skew in (1, 4):
        job = job_on_disk(tmp_path, f"{flags} --routing-skew {skew}")
        model = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
        logits = model(torch.arange(4096).view(64, 64), output_router_logits=True).router_logits[0]
        counts = logits.topk(2).indices.flatten().bincount(minlength=32)
        loads[skew] = float(counts.max() / counts.float().mean())
    assert loads[1] < 2.2
    assert loads[4] == pytest.approx(4, rel=0.25)
    job["recipes"] = {"eager": []}
    ours = peer_worker.take_turn(job, "eager")
    assert ours["losses"][0] == pytest.approx(peer_worker.take_turn(job, "stock")["losses"][0], 1e-5)


TURN = {"status": "ok", "parameters_trainable": 10, "adapters_unmoved": 0, "losses": [5.0, 4.9], "seconds": 2.0}
TURN |= {"longest_call_seconds": 0.1, "peak_allocated_bytes": 7}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_output_keeps_the_turns_done_when_the_command_is_killed(ending, tmp_path):
    kills = stand_in(tmp_path / "kills", f"kill -{int(ending)} $PPID; exec sleep 1")
    flags = f"--device cpu --model tiny --seq-length 8 --max-steps 4 --only stock,liger --python liger={kills}"
    command = [sys.executable, "-m", "peftbench", "peers", *flags.split(), "--output", tmp_path / "result.json"]
    ended = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (ended.returncode, result["status"]) == (-ending, "interrupted")
    assert list(result["contenders"]) == ["stock"]
    assert result["contenders"]["stock"]["tokens_per_second"] > 0
    if ending == signal.SIGTERM:
        assert "Interrupted: some turns are missing." in ended.stdout
        assert not list(tmp_path.glob("peftbench-*"))


def test_a_turn_that_times_out_keeps_the_one_before(tmp_path):
    sleeps = stand_in(tmp_path / "sleeps", "exec sleep 30")
    own, job = peers.parse(f"--device cpu --model tiny --seq-length 8 --timeout 1 --python stock={sleeps}".split())
    late = peers.run_worker("stock", tmp_path, own)
    model = {"parameters_trainable": 10}
    assert peers.judge([late], 5.0, job, model)["status"] == "failed"
    assert peers.judge([dict(TURN), {"status": "failed", "error": "It died."}], 5.0, job, model)["status"] == "failed"
    entry = peers.judge([dict(TURN), late], 5.0, job, model)
    assert (entry["status"], entry["tokens_per_second"]) == ("ok", 17 * job.mbs * 8 / 2.0)
    table = peers.table(SAMPLE | {"contenders": {"stock": entry}})
    assert "stock: turn 2 is left out. No result within 1 s." in table


def test_liger_with_no_kernels_for_the_model_gets_no_figure(tmp_path, monkeypatch):
    unpatched = types.SimpleNamespace(AutoLigerKernelForCausalLM=transformers.AutoModelForCausalLM)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", unpatched)
    job_on_disk(tmp_path, "--model tiny --seq-length 8")
    peer_worker.main(tmp_path, "liger")
    turn = json.loads((tmp_path / "turn.json").read_text())
    assert turn == {"status": "failed", "error": "ValueError: Liger has no kernels for llama"}


def test_an_unsupported_model_is_no_error_if_another_contender_ran():
    turn = {"status": "unsupported"}
    assert judging.overall_status({"stock": TURN, "axolotl": turn}) == "ok"
    assert judging.overall_status({"axolotl": turn}) == "error"


def test_a_peer_that_runs_linear_attention_as_a_loop_gets_a_note(tmp_path):
    small_config("qwen3_5_text", **QWEN3_5).save_pretrained(tmp_path / "config")
    job_on_disk(tmp_path, f"--model {tmp_path / 'config'} --seq-length 8")
    peer_worker.main(tmp_path, "stock")
    entry = {"status": "ok", "turns": [json.loads((tmp_path / "turn.json").read_text())]}
    assert "Python loop" in next(contender_notes("stock", entry, 1))


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("axolotl") is None, reason="needs Axolotl")
def test_axolotl_runs_its_kernels_on_the_same_job_as_stock(tmp_path):
    small_config("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64).save_pretrained(tmp_path)
    flags = f"--model {tmp_path} --lora-targets q_proj,k_proj,v_proj,o_proj,experts --seq-length 256 --rounds 1"
    assert peers.main(f"{flags} --only stock,axolotl --output {tmp_path}/result.json".split()) == 0
    [turn] = json.loads((tmp_path / "result.json").read_text())["contenders"]["axolotl"]["turns"]
    assert turn["kernels"] == ["lora_qkv_kernel", "lora_o_kernel", "fused_attn_kernel", "use_scattermoe"]


def test_the_user_can_place_a_cache_and_cannot_turn_telemetry_on(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSLOTH_COMPILE_LOCATION", "/kept")
    monkeypatch.setenv("AXOLOTL_DO_NOT_TRACK", "0")
    environment = turns.worker_environment(tmp_path)
    assert (environment["UNSLOTH_COMPILE_LOCATION"], environment["AXOLOTL_DO_NOT_TRACK"]) == ("/kept", "1")


def test_the_job_has_every_flag_of_a_schema_1_result():
    assert SAMPLE["config"].keys() <= set(peers.JOB_FLAGS)


def test_rounds_alternate():
    assert "".join(peers.turn_order(list("abc"), 3)) == "abccbaabc"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"parameters_trainable": 9}, "trains 9 parameters"),
        ({"adapters_unmoved": 3}, "still zero"),
        ({"losses": [5.1, 5.0]}, "first loss is 5.1"),
        ({"losses": [5.0, float("nan")]}, "not finite"),
        ({"layers_in_4_bits": 0}, "four bits"),
        ({"leak_between_documents": 0.01}, "see each other"),
    ],
)
def test_a_contender_that_did_other_work_gets_no_figure(change, words):
    turn = {"status": "ok", "parameters_trainable": 10, "losses": [5.0, 4.9], "seconds": 1.0, "peak_allocated_bytes": 7}
    turn["adapters_unmoved"] = 0
    job = (5.0, options_for("--max-steps 12"), {"parameters_trainable": 10})
    entry = peers.judge([turn, turn | {"seconds": 3.0, "peak_allocated_bytes": 8}], *job)
    assert (entry["tokens_per_second"], entry["peak_allocated_bytes"]) == (2 * 10 * 32 / 4, 8)
    entry = peers.judge([turn, turn | change], *job)
    assert (entry["status"], entry["tokens_per_second"]) == ("other_work", None)
    assert words in entry["error"]


def test_the_table_of_a_schema_1_result_gives_ratios_and_shows_a_stall():
    result = copy.deepcopy(SAMPLE)
    result["contenders"]["stock"]["tokens_per_second"] = 1000
    result["contenders"]["fast"]["tokens_per_second"] = 2500
    result["matmul"]["flops_per_second"] = 5000 * result["model"]["flops_per_token"]
    assert "| 2.500 | 2.500 | 50.0% |" in " ".join(peers.table(result).split())
    assert "times the mean" not in peers.table(result)
    result["contenders"]["stock"]["turns"][0] |= {"seconds": 17, "longest_call_seconds": 8}
    assert "stock: one step took 8 times the mean" in peers.table(result)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--only torchtune", "Choose from"),
        ("--python fast=python3", "NAME=PYTHON"),
        ("--python unsloth=/no/python", "NAME=PYTHON"),
        ("--grad-acc-steps 2", "not every peer has --grad-acc-steps"),
        ("--skip-iters 1", "at least 2"),
        ("--method full", "set up for adapters"),
        ("--only unsloth-offload", "Add --gradient-checkpointing"),
        ("--output no/such/folder.json", "cannot write"),
    ],
)
def test_bad_options_are_refused_before_any_work(flags, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        peers.main(f"--device cpu {flags}".split())
    assert words in capsys.readouterr().err


def test_flags_of_the_fused_kernels_reach_only_their_contenders(tmp_path):
    flags = "--device cpu --model tiny --seq-length 8 --no-keep-attention --no-hopper-matmuls"
    own, job = peers.parse(flags.split())
    peers.write_job(job, tmp_path, own.fused_flags)
    recipes = json.loads((tmp_path / "job.json").read_text())["recipes"]
    assert recipes["fast"] == ["--fast", "--no-keep-attention", "--no-hopper-matmuls"]
    assert "--no-hopper-matmuls" in set(recipes["fused"]) - set(recipes["inductor"])
