"""Sharding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ..errors import InputError
from ..options import Json, Options, shard_count
from .world import World

DDP_BUCKET_BYTES = 25 * 2**20


class Echo:
    """Stands in for FSDP2's collectives on a simulated rank.

    Every other rank's shard is taken to equal this one's. The fake group alone may leave zeros or NaNs in the
    gathered weights, and those run at another speed.
    """

    def allocate(self, size: Sequence[int], **how: Any) -> Tensor:
        return torch.empty(*size, **how)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        if len(output_tensor) < len(input_tensor):
            output_tensor.copy_(input_tensor[: len(output_tensor)])
            return
        done = len(input_tensor)  # Rank 0's input is the start of its output.
        while more := min(done, len(output_tensor) - done):  # Contiguous copies are the cheapest.
            output_tensor[done : done + more] = output_tensor[:more]
            done += more


def keeps_base(options: Options) -> bool:
    return options.no_reshard_after_forward and options.method != "full"


def shard(root: Any, blocks: list[Any], world: World, options: Options | None = None) -> None:
    """One group for each block, and one for the rest, so that a tied embedding and head share theirs.

    Where the frozen base stays gathered, the adapters are a group apart, which each step gathers anew.
    """
    o = options or Options(strategy="fsdp2", devices=world.size)
    how: Json = {"mesh": world.mesh(shard_count(o))}
    how["mp_policy"] = MixedPrecisionPolicy(reduce_dtype=getattr(torch, o.reduce_dtype))
    if o.cpu_offload:
        how["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    if o.no_reshard_after_forward:
        how["reshard_after_forward"] = False
    weights = [weight for block in blocks for weight in block.parameters()]
    if len(set(weights)) < len(weights):
        raise InputError("This model's blocks share weights, which FSDP2 cannot put in two groups. Use --strategy ddp.")
    groups, adapters = list(blocks), None
    if keeps_base(o):
        groups, adapters = [*blocks, root.model], {p for p in root.parameters() if p.requires_grad}
        root.adapters = nn.ModuleList(m for m in root.modules() if adapters.intersection(m.parameters(recurse=False)))
    for module in groups:
        fully_shard(module, ignored_params=adapters, **how)
        module.set_reshard_after_backward(not keeps_base(o), recurse=False)
    fully_shard(root, **how)
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :][: o.prefetch])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][: o.prefetch])
    for module in (*groups, root) if o.simulate_world_size else ():
        module.set_custom_all_gather(Echo())
        module.set_custom_reduce_scatter(Echo())


def reduce_in_slices(dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """A DDP hook that takes the mean of a bucket in another dtype than its gradients', beside the backward pass.

    The first step has every gradient in one bucket, so a whole copy would take as much memory as Adam's state.
    """
    devices, length = torch.get_device_module(device), DDP_BUCKET_BYTES // dtype.itemsize
    stream = devices.Stream()

    def hook(_state: None, bucket: Any) -> Any:
        stream.wait_stream(devices.current_stream())
        with devices.stream(stream):
            for part in bucket.buffer().split(length):
                dist.all_reduce(share := part.to(dtype).div_(dist.get_world_size()))
                part.copy_(share)
            done: Any = torch.futures.Future(devices=[device] if device.type == "cuda" else None)
            done.set_result(bucket.buffer())  # DDP's stream waits for this one's work up to here.
        return done

    hook.__annotations__.clear()  # DDP compares them with classes, and here they are text.
    return hook


def replicate(root: nn.Module, options: Options, world: World) -> Any:
    ddp = DistributedDataParallel(root, init_sync=False, gradient_as_bucket_view=True)  # The ranks' weights are alike.
    ddp.broadcast_buffers = False  # The argument's name depends on the torch version.
    dtype = getattr(torch, options.reduce_dtype)
    if options.devices > 1 and any(p.dtype != dtype for p in root.parameters() if p.requires_grad):
        ddp.register_comm_hook(None, reduce_in_slices(dtype, world.device))
    return ddp


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: DTensor) -> slice:
    mesh = tensor.device_mesh
    start = math.ceil(len(tensor) / mesh.size(-1)) * mesh.get_local_rank(mesh.ndim - 1)
    return slice(start, start + len(tensor.to_local()))


def fill(target: Tensor, whole: Any) -> None:
    """Copy this rank's rows of `whole`, which is a tensor or a lazy slice of a file."""
    if not isinstance(target, DTensor):
        target.copy_(whole[...])
    elif len(target.to_local()):
        target.to_local().copy_(whole[own_rows(target)])


def unsharded(tensor: Tensor) -> Tensor:
    """Not `full_tensor`: gloo's worker threads race after its coalesced gather, and now and then corrupt the heap."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=mesh.device_type)
    whole[own_rows(tensor)] = tensor.to_local()
    dist.all_reduce(whole, group=mesh.get_group(mesh.ndim - 1))
    return whole
