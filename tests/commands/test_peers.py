import copy
import json
import sys

import pytest
from harness import ROOT, options_for
from reference import small_config

from peftbench.commands import peer_worker, peers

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
    status = peers.main(
        f"{flags} --only inductor,stock,liger,unsloth --python liger={dies} --python unsloth={bare}".split()
    )
    out, err = capfd.readouterr()
    result = json.loads(out)
    contenders = result["contenders"]
    assert (status, result["status"]) == (1, "error")
    statuses = {name: entry["status"] for name, entry in contenders.items()}
    assert statuses == {"stock": "ok", "liger": "failed", "unsloth": "absent", "inductor": "ok"}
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
        ("--only axolotl", "Choose from"),
        ("--python fast=python3", "NAME=PYTHON"),
        ("--python unsloth=/no/python", "NAME=PYTHON"),
        ("--grad-acc-steps 2", "not every peer has --grad-acc-steps"),
        ("--skip-iters 1", "at least 2"),
        ("--output no/such/folder.json", "cannot write"),
    ],
)
def test_bad_options_are_refused_before_any_work(flags, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        peers.main(f"--device cpu {flags}".split())
    assert words in capsys.readouterr().err
