import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, SCRIPT

FLAGS = ["--device", "cpu", "--max-steps", "3", "--output", "-"]


def output_of(command, folder, **settings):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | settings
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_a_lone_copy_runs_offline(tmp_path):
    shutil.copy(SCRIPT, tmp_path)
    (tmp_path / "peftbench.py").write_text("raise ImportError('a lone copy has no peftbench')")
    assert json.loads(output_of([sys.executable, "benchmark_peft.py", *FLAGS], tmp_path))["status"] == "ok"


def test_a_lone_copy_says_how_to_get_an_add_on(tmp_path):
    shutil.copy(SCRIPT, tmp_path)
    (tmp_path / "peftbench.py").write_text("raise ImportError('a lone copy has no peftbench')")
    command = [sys.executable, "benchmark_peft.py", *FLAGS, "--kernels", "fused"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True)
    assert done.returncode == 2
    assert "pip install '.[fused]'" in json.loads(done.stdout)["error"]


def test_the_scripts_header_lists_the_requirements():
    listed = re.findall(r'^#   "(.+)",$', Path(SCRIPT).read_text(), re.MULTILINE)
    assert listed == (ROOT / "requirements.txt").read_text().split()


def test_the_wheels_commands_run_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    output_of([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path], source)
    shutil.rmtree(source)
    install = ["install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")]
    output_of([sys.executable, "-m", "pip", *install], tmp_path)
    with (site / "benchmark_peft.py").open("a") as script:  # So that its hash tells it from the checkout's.
        script.write("# installed\n")
    result = json.loads(output_of([site / "bin/benchmark-peft", *FLAGS], tmp_path, PYTHONPATH=str(site)))
    assert result["status"] == "ok"
    assert result["environment"]["script_sha256"] in output_of(["sha256sum", "benchmark_peft.py"], site)
    assert "--jit-backend" in output_of([site / "bin/peftbench", "run", "--help"], tmp_path, PYTHONPATH=str(site))
    assert (site / "peftbench/addons/fused/block.py").exists()
    assert (site / "peftbench/commands/report/page.html").exists()
