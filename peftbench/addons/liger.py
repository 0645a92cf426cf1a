"""Liger's kernels with its default choices, as transformers' Trainer applies them."""

from typing import Any

from liger_kernel.transformers import monkey_patch

from . import base_of


def apply(model: Any) -> list[str]:
    """Patch the model, and return what changed. Liger also patches the model's family for the whole process."""
    base = base_of(model)
    if base.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise ValueError(f"Liger has no kernels for {base.config.model_type}")
    kinds = {module: type(module).__name__ for module in base.modules() if "forward" not in vars(module)}
    monkey_patch._apply_liger_kernel_to_instance(model=base)
    patched = [kind for module, kind in kinds.items() if "forward" in vars(module)]
    return [f"{patched.count(kind)} x {kind}" for kind in dict.fromkeys(patched)]
