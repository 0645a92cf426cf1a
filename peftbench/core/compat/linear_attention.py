"""Work-arounds for flash-linear-attention 0.6, and for how transformers 5.17 to 5.27 call such packages."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import sys
from typing import Any
from unittest.mock import patch

import torch
from packaging.version import Version

HOPPER = 9


def fla_refuses_backward(device: int) -> bool:
    """Its gated backward pass. With tilelang it has other kernels."""
    if torch.cuda.get_device_capability(device)[0] != HOPPER or importlib.util.find_spec("tilelang"):
        return False
    return Version("3.4") <= Version(importlib.metadata.version("triton")) < Version("3.7.1")


def without_optional_kernels() -> contextlib.AbstractContextManager[Any]:
    """transformers then runs its own torch code where it would call an installed package, as it does in an export."""
    hub_kernels = importlib.import_module("transformers.integrations.hub_kernels")
    return patch.object(hub_kernels, "is_torchdynamo_exporting", lambda: True)


def keep_delta_rule_from_exporting(stack: contextlib.ExitStack) -> None:
    """torch 2.11's dynamo tells traced code that it is an export.

    transformers then passes over flash-linear-attention, and inverts each chunk in a loop that Thunder cannot take.
    """
    for name, module in list(sys.modules.items()):
        is_family = name.startswith("transformers.models.") and "torch_chunk_gated_delta_rule" in vars(module)
        if is_family or name == "transformers.integrations.hub_kernels":
            stack.enter_context(patch.object(module, "is_torchdynamo_exporting", lambda: False, create=True))
