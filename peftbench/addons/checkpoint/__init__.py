"""Save a run and resume it. `group` is a gloo group of all ranks, or None for one rank."""

from .folder import CheckpointError, Saved, newest, require_same, require_writable
from .state import load, save

__all__ = ["CheckpointError", "Saved", "load", "newest", "require_same", "require_writable", "save"]
