"""Provenance."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import torch

from .options import Json


def source_hash(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def own_kernels_hash(spec: str) -> dict[str, str]:
    """Of the module or package that --kernels names, so that runs before and after an edit are no repeats."""
    with patch.object(sys, "path", [*sys.path, os.getcwd()]), contextlib.suppress(ValueError, OSError):
        if ":" in spec and (found := importlib.util.find_spec(spec.partition(":")[0].partition(".")[0])):
            inside = [file for home in found.submodule_search_locations or () for file in Path(home).rglob("*.py")]
            return {"kernels_sha256": source_hash(sorted(inside) or [Path(str(found.origin))])}
    return {}  # It has no source file.


PACKAGES = "torch transformers peft datasets lightning-thunder triton liger-kernel bitsandbytes peftbench".split()  # noqa: SIM905


def versions() -> Json:
    found = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def in_package() -> bool:
    """Whether this code runs as peftbench.core, and not as the single file."""
    return __package__ == "peftbench.core"


def script_path() -> Path:
    """The single file, which is what ranks and trials start. It is installed beside the package."""
    here = Path(__file__).absolute()
    return here.parents[2] / "benchmark_peft.py" if in_package() else here


def script_hash() -> str:
    """The hash of the single file. The package gives that of the file that it builds, so the same code has one hash."""
    if in_package():
        return hashlib.sha256(importlib.import_module("peftbench.bundle").build().encode()).hexdigest()
    return source_hash([script_path()])
