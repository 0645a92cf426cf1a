"""peftbench.run, plan and compare."""

import json
import re
import signal
import subprocess
import sys
import threading
import time

import made_up
import pytest
import torch
import torch.distributed as dist
from harness import ROOT

import benchmark_peft
import peftbench
from peftbench.commands import compare, plan

JOB = {"model": "tiny", "device": "cpu", "seq_length": 32, "max_steps": 4}


def test_a_run_returns_what_it_writes_and_leaves_the_caller_as_it_was(tmp_path, bench, capfd):
    wanted = bench("--lora-targets q_proj,v_proj --lr 1e-2 --check")
    random_state = torch.get_rng_state()
    file = tmp_path / "a result.json"
    result = peftbench.run(**JOB, lora_targets=("q_proj", "v_proj"), lr=1e-2, check=True, packing=False, output=file)
    assert result == json.loads(file.read_text())
    assert result["config"] == wanted["config"] | {"output": str(file)}
    assert [step["loss"] for step in result["steps"]] == [step["loss"] for step in wanted["steps"]]
    assert torch.equal(random_state, torch.get_rng_state())
    out, err = capfd.readouterr()
    assert (out, "tokens/s/GPU" in err) == ("", True)


def test_a_failed_run_is_returned_or_raised_and_the_next_one_is_none_the_worse():
    failed = peftbench.run(**JOB, kernels="sample_kernels:out_of_memory")  # Found through this process's sys.path.
    assert (failed["status"], failed["config"]["output"]) == ("oom", None)
    with pytest.raises(benchmark_peft.InputError, match=r"No config\.json at --model \./absent"):
        peftbench.run(**JOB | {"model": "./absent"})


def test_ctrl_c_lets_the_run_write_its_result_and_is_then_raised(tmp_path):
    def press_after_a_save():
        while not (tmp_path / "step-3").exists():
            time.sleep(0.05)
        time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_after_a_save, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        peftbench.run(**JOB | {"max_steps": 3000}, save_dir=tmp_path, save_every=3, output=tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["status"] == "interrupted"


@pytest.mark.parametrize("function", [peftbench.run, peftbench.plan])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"max_step": 3}, "no flag max_step. Did you mean max_steps?"),
        ({"help": True}, "no flag help"),
        ({"mbs": 0}, "at least 1"),
        ({"mbs": True}, "expected one argument"),
        ({"fast": "no"}, "is a switch"),
        ({"compile": "tvm"}, "invalid choice"),
        ({"kernels": print}, "Give text, a number or a path"),
        ({"packing": True, "var_seq_length": True}, "nothing to vary"),
        ({"output": "no/such/folder/result.json"}, "cannot write --output"),
    ],
)
def test_bad_keywords_raise_and_print_nothing(function, flags, words, capfd):
    with pytest.raises(peftbench.InputError, match=re.escape(words)):
        function(**flags)
    assert capfd.readouterr() == ("", "")


def test_a_run_under_a_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(peftbench.InputError, match="starts its own ranks"):
        peftbench.run(**JOB)


def test_a_plan_is_what_the_command_writes_each_time(tmp_path):
    file = tmp_path / "plan.json"
    assert plan.main(["--model=tiny", "--gpu=l4", "--gpus=2", f"--output={file}"]) == 0
    wanted = json.loads(file.read_text())
    file.unlink()
    with pytest.raises(peftbench.InputError, match="no FP8"):
        peftbench.plan(model="tiny", gpu="a100", fp8=True)
    assert peftbench.plan(model="tiny", gpu="l4", gpus=2, output=file) == wanted == json.loads(file.read_text())


def test_a_plan_leaves_the_callers_process_group_alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(peftbench.InputError, match="process group"):
            peftbench.plan(model="tiny")
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


def test_a_comparison_is_what_the_command_writes_and_holds_the_gates_verdict(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    made_up.write(tmp_path / "-before", *map(made_up.result, (1000, 1001, 999)))
    made_up.write(tmp_path / "after", *map(made_up.result, (800, 801, 799)))
    assert compare.main(["./-before", "after", "--fail-if-slower=3%", "--price=2", "--output=table.json"]) == 4
    capfd.readouterr()
    found = peftbench.compare("-before", "after", fail_if_slower="3%", price=2, output="table.md")
    assert found == json.loads((tmp_path / "table.json").read_text())
    assert (found["gate"]["status"], found["rows"][1]["ratio"]) == ("failed", pytest.approx(0.8, 1e-4))
    assert "| slower" in (tmp_path / "table.md").read_text()
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("paths", "flags", "words"),
    [
        ([], {}, "takes the paths"),
        ([{"schema_version": 1}], {}, "takes the paths"),
        (["absent"], {}, "no file or folder"),
        (["a", "b"], {"fail_if_slower": 0.03}, "not a percentage"),
        (["a"], {"prize": 2}, "Did you mean price"),
    ],
)
def test_a_comparison_raises_on_bad_input(paths, flags, words):
    with pytest.raises(peftbench.InputError, match=words):
        peftbench.compare(*paths, **flags)


@pytest.mark.parametrize(
    "program",
    [
        "peftbench.compare(result)",
        "from peftbench.commands import compare; assert compare.main([result]) == 0",
        "from peftbench.commands import report; assert report.main([result, '--output=-']) == 0",
    ],
)
def test_reading_results_imports_no_torch(program):
    start = f"import sys, peftbench; result = {str(made_up.SAMPLE)!r}"
    ending = "assert not {'torch', 'transformers'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", f"{start}\n{program}\n{ending}"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr
