"""Linear attention by the gated delta rule: whose kernels will run it, and its packed rows."""

from __future__ import annotations

import contextlib
import importlib.util
from typing import Any

import torch

from ..addon_loader import load_addon
from ..compat.linear_attention import fla_refuses_backward, without_optional_kernels
from ..derived import local_rank
from ..errors import InputError
from ..options import Options
from ..result import Report
from .structure import base_of, delta_rule_layers

PACKING = "--packing of linear attention"
LASTING_A_LOG = -4.0  # A state then lasts some 40 tokens.


def has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def runs_stock_delta_rule(model: Any, options: Options) -> bool:
    """Whether the model has linear attention that is left to transformers, and so to flash-linear-attention."""
    if not delta_rule_layers(model):
        return False
    return options.kernels != "fused" or not load_addon("fused", "--kernels fused").takes_linear_attention(model)


def warn_about_linear_attention(model: Any, options: Options, report: Report) -> None:
    """flash-linear-attention runs only on a GPU, so on a CPU nothing is lost without it."""
    if options.device == "cuda" and not has_fla() and runs_stock_delta_rule(model, options):
        own_kernels = "" if options.fast or options.kernels == "fused" else " (or, for Qwen3.5, use --fast)"
        report.warn(
            "slow_linear_attention",
            f"flash-linear-attention is not installed, so transformers runs {len(delta_rule_layers(model))} layer(s) "
            "of linear attention as a Python loop in float32. That is far slower than a kernel. "
            f"Run: pip install flash-linear-attention{own_kernels}",
        )


def require_usable_fla(model: Any, options: Options) -> None:
    """For a run on this machine. The package itself would refuse only in the first backward pass."""
    trains_on_fla = options.device == "cuda" and not options.forward_only and has_fla()
    if trains_on_fla and runs_stock_delta_rule(model, options) and fla_refuses_backward(local_rank()):
        raise InputError(
            "flash-linear-attention refuses to train on a Hopper GPU with Triton 3.4 to 3.7.0, which gets its "
            "gradients wrong. Use --fast, or install tilelang, or a torch that comes with Triton 3.7.1 or later."
        )


def without_fla(model: Any) -> contextlib.AbstractContextManager[Any]:
    """For a check's reference, which must not share that package's faults."""
    return without_optional_kernels() if delta_rule_layers(model) else contextlib.nullcontext()


@torch.no_grad()
def slow_decays(model: Any) -> None:
    """For a check on random weights, whose state is gone after a token.

    That would hide a wrong state, and leave the decays a gradient that is mostly rounding.
    """
    for layer in delta_rule_layers(model):
        for name, weight in layer.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(LASTING_A_LOG)


def pack_linear_attention(model: Any) -> None:
    if layers := delta_rule_layers(model):
        load_addon("linear_attention", PACKING).keep_documents_apart(base_of(model).get_decoder(), layers)


def with_constant_decays(model: Any) -> contextlib.AbstractContextManager[None]:
    """Goes around a pass whose gradients must be exactly zero for an earlier document."""
    if layers := delta_rule_layers(model):
        return load_addon("linear_attention", PACKING).with_constant_decays(layers)
    return contextlib.nullcontext()
