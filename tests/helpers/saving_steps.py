"""Saving and loading through the checkpoint add-on, and ways to see or make that fail."""

import contextlib
import resource

import pytest
import torch

from peftbench.addons import checkpoint
from peftbench.addons.checkpoint import CheckpointError

CPU = torch.device("cpu")
JOB = {"--lora-rank": 16, "--lora-targets": ["all-linear"]}
POSITION = {"rows": 8, "file": "é.txt"}


def save(folder, step, model, optimizer, group=None):
    return checkpoint.save(folder, step, model, optimizer, JOB, POSITION, CPU, group)


def load(folder, model, optimizer, group=None):
    return checkpoint.load(checkpoint.newest(folder), model, optimizer, CPU, group)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refusal(function, *arguments):
    with pytest.raises(CheckpointError) as caught:
        function(*arguments)
    return str(caught.value)


@contextlib.contextmanager
def files_limited_to(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (before[0] if size is None else size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
