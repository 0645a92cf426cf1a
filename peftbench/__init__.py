"""A benchmark for LoRA fine-tuning. Importing it imports no torch."""

from .api import compare, plan, run
from .core.errors import InputError

__all__ = ["InputError", "compare", "plan", "run"]
