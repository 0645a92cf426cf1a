import json
import os
import shutil
import subprocess
import sys
from hashlib import sha256

import pytest
from harness import ROOT

from peftbench import bundle

FLAGS = ["--device", "cpu", "--max-steps", "3", "--output", "-"]


def output_of(command, folder, **settings):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | settings
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__", "tests", "docs", "benchmarks")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def as_wheel(source):
    output_of([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", source.parent], source)
    return next(source.parent.glob("*.whl"))


def as_git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--message=Test"]):
        output_of([*git, *command], source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_package_runs_outside_the_checkout(package, source, tmp_path):
    site = tmp_path / "site"
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, package(source)]
    output_of([sys.executable, "-m", "pip", *install], tmp_path)
    shutil.rmtree(source)
    with (site / "peftbench/core/loss.py").open("a") as module:  # So that its hash tells it from the checkout.
        module.write("# Installed.\n")
    result = json.loads(output_of([site / "bin/benchmark-peft", *FLAGS], tmp_path, PYTHONPATH=str(site)))
    assert result["status"] == "ok"
    assert result["environment"]["script_sha256"] == sha256(bundle.build(site / "peftbench/core").encode()).hexdigest()
    assert (site / "benchmark_peft.py").read_bytes() == (ROOT / "benchmark_peft.py").read_bytes()
    assert "--jit-backend" in output_of([site / "bin/peftbench", "run", "--help"], tmp_path, PYTHONPATH=str(site))
    assert (site / "peftbench/addons/fused/block.py").exists()
    assert (site / "peftbench/commands/report/page.html").exists()


def test_a_command_that_lacks_a_package_says_how_to_get_it(tmp_path):
    program = "import runpy, sys; sys.modules['tabulate'] = None; runpy.run_module('peftbench', None, '__main__')"
    done = subprocess.run([sys.executable, "-c", program, "compare"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "pip install ." in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def stand_in(file, script):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)


@pytest.mark.parametrize("gpus", ["", "GPU 0: NVIDIA L4"])
def test_the_first_run_installs_only_what_it_needs_and_only_once(gpus, tmp_path):
    log = tmp_path / "calls"
    stand_in(tmp_path / "venv/bin/pip", "")
    stand_in(tmp_path / "venv/bin/python", f'echo "$*" >> {log}')
    stand_in(tmp_path / "bin/nvidia-smi", f"echo {gpus}")
    settings = {"VENV": str(tmp_path / "venv"), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "INSTALLER": "pip"}
    for script in ("benchmark", "benchmark", "test", "benchmark", "test"):
        output_of([ROOT / "scripts" / script], tmp_path, **settings)
    for_run, for_tests = (call for call in log.read_text().splitlines() if "pip install" in call)
    assert ("requirements.txt" in for_run, "triton>=" in for_run) == (True, bool(gpus))
    assert ("[dev]" in for_run, "--quiet" in for_run, "[dev]" in for_tests) == (False, False, True)
