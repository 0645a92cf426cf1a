"""World."""

from __future__ import annotations

import gc
import importlib
import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ..options import Json, Options, local_rank, under_launcher


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    store: dist.Store | None = None
    hosts: Any = None  # A gloo group: the ranks talk through it without waiting for their GPUs.
    patience: timedelta = timedelta(minutes=30)  # torch's own time-outs, which come after the watchdog's.
    meshes: dict[int, Any] = field(default_factory=dict)

    def mesh(self, shards: int) -> Any:
        """The ranks as replicas by shards. Neighbours share a replica, so its gathers can stay inside a node."""
        if shards not in self.meshes:
            replicas = dist.get_world_size() // shards
            shape = {"replica": replicas, "shard": shards} if replicas > 1 else {"shard": shards}
            self.meshes[shards] = dist.device_mesh.init_device_mesh(
                self.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)
            )
            for group in self.meshes[shards].get_all_groups() if replicas > 1 and self.hosts else ():
                dist.distributed_c10d._set_pg_timeout(self.patience, group)  # A new group has torch's default.
        return self.meshes[shards]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def synchronize(self) -> None:
        """Wait until every rank's device is idle."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        if self.size > 1:
            dist.barrier(group=self.hosts)


def join_world(options: Options) -> World:
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", local_rank())
        torch.cuda.set_device(device)
    if options.strategy == "auto":
        return World(0, 1, device)
    if options.simulate_world_size:
        fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
        dist.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=options.simulate_world_size)
        return World(0, 1, device, dist.HashStore())
    wait = timedelta(seconds=options.stall_timeout + 60)
    store, rank, size = next(dist.rendezvous("env://", timeout=wait)) if under_launcher() else (dist.HashStore(), 0, 1)
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)  # It outlives a restart.
    backend: Json = {"backend": "nccl", "device_id": device} if device.type == "cuda" else {"backend": "gloo"}
    dist.init_process_group(store=store, rank=rank, world_size=size, timeout=wait, **backend)
    return World(rank, size, device, store, dist.new_group(backend="gloo", timeout=wait) if size > 1 else None, wait)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def free_host_bytes() -> int:
    """This rank's share of its node's free memory."""
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_bytes(world: World) -> int:
    release_memory()
    world.synchronize()
    if world.device.type == "cuda":
        return min(world.gather(torch.cuda.mem_get_info(world.device)[0]))
    return min(world.gather(free_host_bytes()))
