"""benchmark_peft.py, copied alone to a machine that has only requirements.txt."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from promised import EVERY_RUN, ROOT, RUNS, releases

PACKED = releases("runs")[0]["packed and checked"]
NOT_REQUIRED = ("peftbench", "scipy", "tabulate", "bitsandbytes")


@pytest.fixture
def lone(tmp_path):
    """Runs the copy, and returns its result with `exit` added."""
    shutil.copy(ROOT / "benchmark_peft.py", tmp_path)
    hiding = tmp_path / "hiding"
    hiding.mkdir()
    (hiding / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({NOT_REQUIRED}))\n")

    def run(flags, **settings):
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(hiding)} | settings
        command = [sys.executable, "benchmark_peft.py", *f"{flags} --output -".split()]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.stdout, done.stderr[-3000:]
        return json.loads(done.stdout) | {"exit": done.returncode}

    return run


def test_it_runs_offline_with_the_defaults_and_records_its_own_hash(lone, tmp_path):
    with (tmp_path / "benchmark_peft.py").open("a") as script:
        script.write("# edited\n")
    result = lone("--device cpu --max-steps 3")
    assert (result["exit"], result["status"]) == (0, "ok")
    wanted = hashlib.sha256((tmp_path / "benchmark_peft.py").read_bytes()).hexdigest()
    assert result["environment"]["script_sha256"] == wanted


def test_it_starts_two_ranks_that_pack_a_data_set_and_pass_the_check(lone):
    result = lone(f"{EVERY_RUN} {RUNS['packed and checked']} --devices 2")
    assert (result["exit"], result["check"]["passed"], result["environment"]["world_size"]) == (0, True, 2)
    assert result["steps"][0]["tokens"] == sum(PACKED["tokens"][:2])


def test_thunder_gives_the_released_losses(lone):
    result = lone(f"{EVERY_RUN} {RUNS['packed and checked']} --jit-backend thunder --thunder-executors torch")
    assert (result["exit"], result["check"]["passed"]) == (0, True)
    assert "torch" in result["compile"]["executors"]
    assert [step["loss"] for step in result["steps"]] == pytest.approx(PACKED["losses"], rel=1e-4)


def test_it_says_how_to_get_an_add_on(lone):
    result = lone("--device cpu --kernels fused", TRITON_INTERPRET="1")
    assert result["exit"] == 2
    assert "pip install '.[fused]'" in result["error"]
