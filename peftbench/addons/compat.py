"""What the add-ons need of torch, peft, Thunder and Liger, and these offer under no public name."""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

# A use of `.name.weight` for more than its dtype, device or shape.
WEIGHT_READ = re.compile(r"\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))")


def leaves_of(nested: Any) -> list[Any]:
    """What some nested lists and tuples hold, in order. Up to 2.14, torch's walk over them is private."""
    return pytree.tree_leaves(nested)


def clone_tensors(nested: Any) -> Any:
    """The same nesting, with a copy of each tensor. It is the same private walk as in `leaves_of`."""
    return pytree.tree_map_only(Tensor, Tensor.clone, nested)


def scaled_matmul(
    left: Tensor, right: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The product of two FP8 matrices.

    The public `F.scaled_mm` calls another operator, `_scaled_mm_v2`. The figures of --fp8 are those of this one.
    """
    return torch._scaled_mm(left, right, row_scales, column_scales, bias, out_dtype=dtype, use_fast_accum=True)


class FixedDtypeLinear(nn.Linear):
    """A layer with parameters that `model.to` moves but does not cast.

    Up to torch 2.14, `to`, `half` and `float` reach a model's layers only through the private `_apply`.
    """

    fixed_dtype_names: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def without_casting(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_fixed = any(tensor is getattr(self, name) for name in self.fixed_dtype_names)
            if is_fixed and changed.dtype != tensor.dtype:
                return tensor.to(changed.device)
            return changed

        return super()._apply(without_casting, recurse)


def replace_merging(lora_layer: nn.Module, replacement: Callable[..., Any]) -> None:
    """Have peft call `replacement` where it would merge or unload this layer. Up to 0.22, it has no hook for that."""
    vars(lora_layer).update(merge=replacement, unload_and_optionally_merge_module=replacement)


@functools.cache
def source_of(kind: type) -> str:
    return inspect.getsource(kind)


def read_directly(block: nn.Module) -> set[str]:
    """The names of the layers whose weight the block's own code uses, as Mamba's does, without calling the layer.

    This searches the source, because no probe can tell. A block alone does not say what inputs it takes, and a call
    shows only one branch: Mamba reads three layers' weights where it has its CUDA kernels, and one where it has not.
    """
    names = set()
    for kind in {kind for module in block.modules() for kind in type(module).__mro__}:
        if kind.__module__.partition(".")[0] not in ("torch", "peft"):
            with contextlib.suppress(OSError, TypeError):  # The class has no source file.
                names.update(WEIGHT_READ.findall(source_of(kind)))
    return names


def thunder_symbol(custom_op: Any) -> Any:
    """Let Thunder trace a `torch.library.custom_op`. In lightning-thunder 0.2.7, that is still private."""
    return importlib.import_module("thunder.torch.custom_op")._register_custom_op(custom_op)


def apply_liger_to_instance(model: nn.Module) -> None:
    """As transformers' Trainer does. Liger 0.8's public functions each serve one family, or load a new model."""
    importlib.import_module("liger_kernel.transformers.monkey_patch")._apply_liger_kernel_to_instance(model=model)
