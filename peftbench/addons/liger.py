"""Liger's kernels with its default choices, as transformers' Trainer applies them."""

from collections import Counter
from typing import Any

from liger_kernel.transformers import monkey_patch

from . import base_of
from .compat import apply_liger_to_instance


def apply(model: Any) -> list[str]:
    """Patch the model, and return what changed. Liger also patches the model's family for the whole process."""
    base = base_of(model)
    if base.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise ValueError(f"Liger has no kernels for {base.config.model_type}")
    # Liger gives each module that it patches a `forward` of its own, and may rename its class.
    stock_kinds = {module: type(module).__name__ for module in base.modules() if "forward" not in vars(module)}
    apply_liger_to_instance(base)
    patched = Counter(kind for module, kind in stock_kinds.items() if "forward" in vars(module))
    return [f"{count} x {kind}" for kind, count in patched.items()]
