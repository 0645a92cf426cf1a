"""Save a run and resume it. `group` is a gloo group of all ranks, or None for one rank."""

from .folder import CheckpointError, Saved, newest, require_same, require_writable
from .job import compare_position, find_start, identify_job, one_of_each, position, starts_afresh
from .lock import locked
from .state import load, save

__all__ = [
    "CheckpointError",
    "Saved",
    "compare_position",
    "find_start",
    "identify_job",
    "load",
    "locked",
    "newest",
    "one_of_each",
    "position",
    "require_same",
    "require_writable",
    "save",
    "starts_afresh",
]
