"""Work-arounds for peft 0.21 and 0.22, and the layers on which its all-linear would put a useless adapter."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


def import_bitsandbytes_offline() -> None:
    """peft imports it wherever it is installed, and on some CPUs 0.50 then asks the hub for an inference kernel."""
    if "bitsandbytes" in sys.modules or not all(map(importlib.util.find_spec, ("bitsandbytes", "kernels"))):
        return
    with patch("kernels.get_kernel", return_value=argparse.Namespace(gemm_4bit_forward=None)), torch.device("cpu"):
        importlib.import_module("bitsandbytes")


@contextlib.contextmanager
def without_pattern_warnings() -> Iterator[None]:
    """peft warns of patterns that it wrote itself, or that we did. The user's names are tested before it sees them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The following (rank|alpha)_pattern keys did not match")
        warnings.filterwarnings("ignore", "You have passed exclude_modules=")
        warnings.filterwarnings("ignore", "target_(modules|parameters)=.* were set but no")
        yield


def fused_name(model: Any, name: str) -> str | None:
    """The parameter for which peft takes a target such as `w1`, in the families whose experts were once layers."""
    conversion = importlib.import_module("peft.utils.transformers_weight_conversion")
    family = conversion._MODEL_TO_CONVERSION_PATTERN.get(model.config.model_type)
    parent, dot, leaf = name.rpartition(".")
    fused = conversion._MOE_TARGET_MODULE_MAPPING.get(family, {}).get(leaf)
    return parent + dot + fused if fused else None


def forward_with_merged_weights(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """What a nest of peft's ParamWrappers computes: the module inside, with each adapter added to its weight."""
    merged = {}
    layer = wrapper
    while isinstance(layer, peft.tuners.lora.ParamWrapper):
        merged[layer.parameter_name] = layer.get_param() + layer.get_delta_weight("default")
        layer = layer.base_layer
    return torch.func.functional_call(layer, merged, args, kwargs, tie_weights=False)


def make_parameter_adapters_traceable(model: nn.Module) -> None:
    """peft 0.21 and 0.22 give an adapted module a new class in each pass, so dynamo compiles it anew each time."""
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.ParamWrapper) and "forward" not in vars(module):
            vars(module)["forward"] = types.MethodType(forward_with_merged_weights, module)


@functools.cache
def code_of(kind: type) -> str:
    """The source of a module's methods, less torch's and those that initialise."""
    found = ""
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if "init" not in name and not function.__module__.startswith("torch."):
            with contextlib.suppress(OSError):
                found += inspect.getsource(function)
    return found


def is_bypassed(parent: Any, name: str) -> bool:
    """Whether the parent hands its layer's weight to a kernel, and so never calls the adapter.

    This reads the source, since no probe can tell: such a branch runs only on a GPU that has the kernel's package.
    """
    code = code_of(parent.__class__)
    if not re.search(rf"self\.{name}\.weight\b(?!\.(dtype|device|shape|size|is_))", code):
        return False
    never_called = f"self.{name}(" not in code
    in_state_space_kernel = hasattr(parent, "conv1d")
    read_in_training = re.search(rf"if self\.training\b.*:\n.*self\.{name}\.weight", code)
    return bool(never_called or in_state_space_kernel or read_in_training)


def only_multiplies(layer: Any) -> bool:
    """Routers and grouped layers are subclasses of nn.Linear that do more."""
    if type(layer) in (nn.Linear, Conv1D):
        return True
    in_features = layer.weight.shape[1 if isinstance(layer, nn.Linear) else 0]
    out_features = layer.weight.numel() // in_features
    return layer(layer.weight.new_empty(2, 3, in_features)).shape == (2, 3, out_features)


def takes_no_adapter(model: Any, path: str) -> bool:
    """Whether an adapter on this linear layer would be bypassed, get no gradient, or break the model."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    try:
        peft.tuners.tuners_utils._check_lora_target_modules_mamba(peft.LoraConfig(), model, name)
        if not only_multiplies(model.get_submodule(path)):
            return True
    except (ValueError, RuntimeError, AttributeError, TypeError):
        return True
    picks_positions = "Indexer" in type(parent).__name__
    return picks_positions or is_bypassed(parent, name)
