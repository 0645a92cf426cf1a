"""Save a run and resume it. `group` is a gloo group of all ranks, or None for one rank."""

from .folder import CheckpointError, Saved, newest, require_same, require_writable
from .job import compare_data, find_start, identify_data, identify_job
from .state import load, save

__all__ = [
    "CheckpointError",
    "Saved",
    "compare_data",
    "find_start",
    "identify_data",
    "identify_job",
    "load",
    "newest",
    "require_same",
    "require_writable",
    "save",
]
