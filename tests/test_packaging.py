import json
import os
import shutil
import subprocess
import sys

from harness import ROOT

FLAGS = ["--device", "cpu", "--max-steps", "3", "--output", "-"]


def output_of(command, folder, **settings):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | settings
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_wheels_commands_run_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    output_of([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path], source)
    shutil.rmtree(source)
    install = ["install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")]
    output_of([sys.executable, "-m", "pip", *install], tmp_path)
    result = json.loads(output_of([site / "bin/benchmark-peft", *FLAGS], tmp_path, PYTHONPATH=str(site)))
    assert result["status"] == "ok"
    assert result["environment"]["script_sha256"] in output_of(["sha256sum", "benchmark_peft.py"], site)
    assert "--jit-backend" in output_of([site / "bin/peftbench", "run", "--help"], tmp_path, PYTHONPATH=str(site))
    assert (site / "peftbench/addons/fused/block.py").exists()
    assert (site / "peftbench/commands/report/page.html").exists()
