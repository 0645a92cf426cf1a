"""How the single file is built, and that it can share a process with the package."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, SCRIPT

import benchmark_peft
from peftbench import bundle
from peftbench.core.run import main

TEXT = Path(SCRIPT).read_text()


@pytest.fixture
def checkout(tmp_path):
    for folder in ("peftbench", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(SCRIPT, tmp_path)
    return tmp_path


def python(checkout, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=checkout, capture_output=True, text=True)


def append(file, code):
    file.write_text(f"{file.read_text()}\n\n{code}\n")


def test_the_header_lists_the_requirements():
    assert re.findall(r'^#   "(.+)",$', TEXT, re.MULTILINE) == (ROOT / "requirements.txt").read_text().split()


def test_every_module_is_in_the_contents_and_under_a_banner_and_the_run_comes_first():
    files = [file for file in (ROOT / "peftbench/core").rglob("*.py") if file.name != "__init__.py"]
    banners = re.findall(r"^# ---- (\S+) -+$", TEXT, re.MULTILINE)
    assert sorted(banners) == sorted(file.relative_to(ROOT / "peftbench/core").as_posix() for file in files)
    assert re.findall(r"^#   (\S+\.py) +\S", TEXT, re.MULTILINE) == banners
    assert banners[0] == "run.py"


def test_an_edit_to_the_core_changes_the_hash_and_fails_the_check_until_the_file_is_built(checkout):
    ask = "from peftbench.core import provenance as p; p.warn_if_script_is_stale(); print(p.script_hash())"

    def state():
        asked = python(checkout, "-c", ask)
        is_hash_of_file = hashlib.sha256((checkout / "benchmark_peft.py").read_bytes()).hexdigest() in asked.stdout
        check = python(checkout, "-S", "scripts/bundle", "--check")  # With no site-packages.
        return check.returncode, is_hash_of_file, "Run scripts/bundle" in asked.stderr

    assert state() == (0, True, False)
    append(checkout / "peftbench/core/loss.py", "EDITED = True")
    assert state() == (1, False, True)
    assert python(checkout, "-S", "scripts/bundle").returncode == 0
    assert state() == (0, True, False)
    assert "EDITED = True" in (checkout / "benchmark_peft.py").read_text()


@pytest.mark.parametrize(
    ("module", "code", "words"),
    [
        ("loss.py", "def summary(): ...", "summary is from both"),
        ("loss.py", "def compile(): ...", "from both Python itself and loss.py"),
        ("loss.py", "from os import times as time", "time is from both"),
        ("loss.py", "from . import stats", "must import plain names"),
        ("loss.py", "from .stats import rate_interval as interval", "must import plain names"),
        ("loss.py", "def late():\n    from .stats import rate_interval", "below its top level"),
        ("loss.py", "from peftbench.addons import fused", "imports peftbench"),
        ("loss.py", "from ..addons import fused", "is no module of the core"),
        ("loss.py", "from .trainer import Trainer", "import each other"),
        ("options.py", "import torch", "runs before the libraries are imported"),
    ],
)
def test_what_would_mean_something_else_in_one_file_is_refused(module, code, words, checkout):
    core = checkout / "peftbench/core"
    append(core / module, code)
    with pytest.raises(bundle.BundleError, match=words):
        bundle.require_one_namespace(core)
        bundle.build(core)


def test_the_file_and_the_package_take_turns_with_packed_rows_under_thunder(tmp_path):
    flags = "--device cpu --seq-length 32 --max-steps 3 --packing --jit-backend thunder --thunder-executors torch"
    results = []
    for start in (main, benchmark_peft.main):
        assert start([*flags.split(), f"--output={tmp_path}/result.json"]) == 0
        results.append(json.loads((tmp_path / "result.json").read_text()))
    first, second = ([step["loss"] for step in result["steps"]] for result in results)
    assert first == second
    assert results[0]["environment"] == results[1]["environment"]
