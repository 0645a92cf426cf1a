"""Kernels."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any
from unittest.mock import patch

from ..addon_loader import load_addon
from ..data.packed_attention import use_varlen_attention
from ..errors import InputError
from ..options import KERNEL_ADDONS, Options, uses_varlen
from .build import quantised
from .structure import is_adapter


def find_kernels(spec: str, load: bool = True) -> Any:
    """The --kernels function. Without `load`, only look for its package, whose import may already patch classes."""
    if spec == "stock":
        return None
    if spec in KERNEL_ADDONS:
        return load_addon(spec, f"--kernels {spec}").apply
    module, _, function = spec.partition(":")
    try:
        with patch.object(sys, "path", [*sys.path, os.getcwd()]):
            if not load and importlib.util.find_spec(module.partition(".")[0]):
                return None
            found = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        remedy = "Drop the .py" if module.endswith(".py") else "Install it, or put it on PYTHONPATH"
        raise InputError(f"Cannot load --kernels {spec}: {error}. {remedy}.") from error
    if not callable(found):
        raise InputError(f"--kernels {spec} is a {type(found).__name__}. Name a function that takes the model.")
    return found


def apply_kernels(model: Any, options: Options) -> list[str]:
    """Let qlora, --packing and --kernels change the meta model. Returns what --kernels says it changed."""
    changes = []
    quantised(model, options)
    if uses_varlen(options):
        use_varlen_attention(model, options)
    if kernels := find_kernels(options.kernels):
        loss_is_idle = options.kernels == "fused" and (options.forward_only or options.loss == "chunked")
        try:
            changes = kernels(model, loss=False) if loss_is_idle else kernels(model)
        except ValueError as error:
            if options.kernels not in KERNEL_ADDONS:
                raise
            raise InputError(f"--kernels {options.kernels} does not suit. {error}. Use --kernels stock.") from error
        if not isinstance(changes, list) or not changes:
            raise InputError(
                f"--kernels {options.kernels} returned {changes!r:.60}, so this run would be stock under another name. "
                "It must change the model in place, and return a list of what it changed."
            )
    strays = [name for name, p in model.named_parameters() if p.requires_grad and not is_adapter(name)]
    if options.method != "full" and strays:
        raise InputError(f"{strays[0]} is trainable, but is not an adapter. Freeze it, or use --method full.")
    return [str(change) for change in changes]
