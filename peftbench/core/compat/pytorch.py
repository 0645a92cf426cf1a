"""What a run needs of torch, and torch offers under no public name or under several."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def defined_operator(name: str) -> Any:
    """What `torch.library.custom_op` last made under that name, or None."""
    return torch._library.custom_ops.OPDEFS.get(name)


def custom_op_once(name: str) -> Callable[[Callable[..., Any]], Any]:
    """A process can hold both the single file and the package. Defining an operator again would break the first's."""
    return lambda function: defined_operator(name) or torch.library.custom_op(name, function, mutates_args=())


def init_fake_process_group(world_size: int) -> None:
    """Rank 0 of a group whose collectives do nothing. Up to 2.14, torch keeps it among its test tools."""
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=world_size)


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    """The groups of a device mesh get torch's default, and not that of the group that they are made from."""
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def collectives_begun(group: Any) -> int:
    return group._get_sequence_number_for_group()


def collective_function(kind: str) -> Callable[..., Any]:
    """all_gather or reduce_scatter on flat tensors, which torch 2.13 renamed; or all_reduce."""
    older_names = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{kind}_single", None) or getattr(dist, older_names.get(kind, kind))


def norm_of_all(tensors: list[Tensor]) -> Tensor:
    """Their joint L2 norm in float32, in a few launches. torch's get_total_norm would sum in their own dtype."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).norm()


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In a few launches, which a CUDA graph can record. Each list must have one dtype."""
    torch._foreach_copy_(targets, sources)


def uses_tf32() -> bool:
    """For float32 matmuls on a GPU. The older getters raise once torch's two ways of setting this have been mixed."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 is torch's default for convolutions, and with TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 for matmuls too.

    Only the older setters keep both of torch's records of it in agreement.
    """
    matmuls = "high" if uses_tf32() else "highest"
    with contextlib.suppress(RuntimeError):
        matmuls = torch.get_float32_matmul_precision()
    convolutions = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmuls)
        torch.backends.cudnn.allow_tf32 = convolutions


def replace_own_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """As `module.to` does, but by any function, and not in its children."""
    module._apply(change, False)


@contextlib.contextmanager
def recording_allocations(file: Path) -> Iterator[None]:
    """Write a snapshot for torch's memory viewer."""
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        yield
        torch.cuda.memory._dump_snapshot(str(file))
    finally:
        torch.cuda.memory._record_memory_history(None)


def main_thread_place() -> str:
    """The file and line that the main thread has reached, for another thread to ask."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
