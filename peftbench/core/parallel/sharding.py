"""FSDP2 and DDP."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from ..addon_loader import load_addon
from ..derived import averages_after_backward, gathers_in_place, job_size, keeps_base, kept_blocks, shard_count
from ..errors import InputError
from ..flags import Json
from ..options import Options
from .averaging import averaging_afterwards
from .shards import kept_whole
from .world import World

DDP_BUCKET_BYTES = 25 * 2**20


class FakeCollectives:
    """Stands in for FSDP2's all-gather and reduce-scatter on a simulated rank.

    Every other rank's shard is taken to equal this one's. The fake group alone may leave zeros or NaNs in the
    gathered weights, and those run at another speed.
    """

    def allocate(self, size: Sequence[int], **settings: Any) -> Tensor:
        return torch.empty(*size, **settings)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        is_reduce_scatter = len(output_tensor) < len(input_tensor)
        if is_reduce_scatter:
            output_tensor.copy_(input_tensor[: len(output_tensor)])
            return
        if not hasattr(output_tensor, "stand_in_copies"):  # A gather in place comes back, and slicing costs host time.
            vars(output_tensor)["stand_in_copies"] = doubling_copies(output_tensor.data, len(input_tensor))
        own_place, copies = vars(output_tensor)["stand_in_copies"]
        own_place.copy_(input_tensor)  # In FSDP2's own buffer it is there already, and torch copies nothing.
        for target, source in copies:
            target.copy_(source)


def doubling_copies(whole: Tensor, done: int) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Its first `done` elements, and the targets and sources that spread them. Contiguous copies are the cheapest."""
    first = whole[:done]
    copies = []
    while more := min(done, len(whole) - done):
        copies.append((whole[done : done + more], whole[:more]))
        done += more
    return first, copies


def use_collectives(root: nn.Module, collectives: Any) -> None:
    """In place of the process group's, in every group of FSDP2."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(collectives)
            module.set_custom_reduce_scatter(collectives)


def fsdp_settings(options: Options, world: World) -> Json:
    settings: Json = {
        "mesh": world.mesh(shard_count(options)),
        "mp_policy": MixedPrecisionPolicy(reduce_dtype=getattr(torch, options.reduce_dtype)),
    }
    if options.cpu_offload:
        settings["offload_policy"] = CPUOffloadPolicy(pin_memory=world.on_gpu)
    if options.no_reshard_after_forward:
        settings["reshard_after_forward"] = False
    return settings


def shard(root: Any, blocks: list[Any], world: World, options: Options | None = None) -> None:
    """One group for each block, and one for the rest, so that a tied embedding and head share theirs.

    Where the frozen base stays gathered, the adapters are a group apart, which each step gathers anew.
    """
    options = options or Options(strategy="fsdp2", devices=world.size)
    settings = fsdp_settings(options, world)
    weights = [weight for block in blocks for weight in block.parameters()]
    if len(set(weights)) < len(weights):
        raise InputError("This model's blocks share weights, which FSDP2 cannot put in two groups. Use --strategy ddp.")
    in_blocks = set(weights)
    rest = [weight for weight in root.parameters() if weight not in in_blocks]
    kept: set[Any] = kept_whole([rest, *(list(block.parameters()) for block in blocks)], options)
    groups = list(blocks)
    adapters = set()
    if keeps_base(options):
        groups.append(root.model)
        adapters = {weight for weight in root.parameters() if weight.requires_grad}
        owners = [module for module in root.modules() if adapters.intersection(module.parameters(recurse=False))]
        root.adapters = nn.ModuleList(owners)
    for module in groups:
        fully_shard(module, ignored_params=kept | adapters, **settings)
        module.set_reshard_after_backward(not keeps_base(options), recurse=False)
    fully_shard(root, ignored_params=kept, **settings)
    set_prefetching(blocks, options)
    if options.simulate_world_size:
        use_collectives(root, FakeCollectives())
    if gathers_in_place(options) and shard_count(options) > 1:
        load_addon("fused.gathering", "--kernels fused").gather_in_place(root)


def set_prefetching(blocks: list[Any], options: Options) -> None:
    """--prefetch counts the sharded blocks. Kept ones on the way to them have little more than adapters to gather."""
    kept = {blocks[index] for index in kept_blocks(options, len(blocks))}

    def first_of(coming: list[Any]) -> list[Any]:
        ends = [end for end, block in enumerate(coming, 1) if block not in kept]
        return coming[: max(ends[: options.prefetch], default=options.prefetch)]

    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(first_of(blocks[index + 1 :]))
        block.set_modules_to_backward_prefetch(first_of(blocks[:index][::-1]))


def reduce_in_slices(dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """A DDP hook that takes the mean of a bucket in another dtype than its gradients', beside the backward pass.

    The first step has every gradient in one bucket, so a whole copy would take as much memory as Adam's state.
    """
    backend = torch.get_device_module(device)
    stream = backend.Stream()
    slice_length = DDP_BUCKET_BYTES // dtype.itemsize

    def hook(_state: None, bucket: Any) -> Any:
        stream.wait_stream(backend.current_stream())
        with backend.stream(stream):
            for part in bucket.buffer().split(slice_length):
                share = part.to(dtype).div_(dist.get_world_size())
                dist.all_reduce(share)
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
    if options.devices > 1 and any(weight.dtype != dtype for weight in root.parameters() if weight.requires_grad):
        ddp.register_comm_hook(None, reduce_in_slices(dtype, world.device))
    return ddp


def reducing_gradients(root: Any, last: bool, options: Options) -> contextlib.AbstractContextManager[Any]:
    """Goes around a micro-batch's passes, so that the ranks reduce their gradients only in the step's last."""
    if isinstance(root, FSDPModule):
        # Holding back a full fine-tune's gradients would leave them unsharded.
        root.set_requires_gradient_sync(last or options.method == "full")
        if shard_count(options) < job_size(options):
            root.set_requires_all_reduce(last)
        if options.no_reshard_after_forward:
            root.set_reshard_after_backward(last, recurse=not keeps_base(options))
    if isinstance(root, DistributedDataParallel) and not last:
        return root.no_sync()
    if averages_after_backward(options) and last and options.devices > 1:
        return averaging_afterwards(root, getattr(torch, options.reduce_dtype))
    return contextlib.nullcontext()
