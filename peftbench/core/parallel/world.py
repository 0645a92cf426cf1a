"""The ranks of a job, and how they meet."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..compat.pytorch import init_fake_process_group, set_group_timeout
from ..derived import local_rank, under_launcher
from ..flags import Json
from ..options import Options
from ..signals import STOP, stopping_on_sigterm
from .nodes import choose_gloo_interface, introduce_ranks


class StoppedBetweenSteps(KeyboardInterrupt):
    """Every rank raises it after the same step, so the weights can be saved."""


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    store: dist.Store | None = None
    hosts: Any = None  # A gloo group: the ranks talk through it without waiting for their GPUs.
    patience: timedelta = timedelta(minutes=30)  # torch's own time-outs, which come after the watchdog's.
    meshes: dict[int, Any] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def mesh(self, shards: int) -> Any:
        """The ranks as replicas by shards. Neighbours share a replica, so its gathers can stay inside a node."""
        if shards not in self.meshes:
            replicas = dist.get_world_size() // shards
            shape = {"replica": replicas, "shard": shards} if replicas > 1 else {"shard": shards}
            mesh = dist.device_mesh.init_device_mesh(
                self.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)
            )
            self.meshes[shards] = mesh
            if replicas > 1 and self.hosts:
                for group in mesh.get_all_groups():
                    set_group_timeout(group, self.patience)
        return self.meshes[shards]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def synchronize(self) -> None:
        """Wait until every rank's device is idle."""
        if self.on_gpu:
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
        init_fake_process_group(options.simulate_world_size)
        return World(0, 1, device, dist.HashStore())
    patience = timedelta(seconds=options.stall_timeout + 60)
    if under_launcher():
        store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    else:
        store, rank, size = dist.HashStore(), 0, 1
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)  # It outlives a restart.
    devices = {device.type}
    if size > 1:
        ranks = introduce_ranks(store, rank, size, device.type)
        choose_gloo_interface(ranks, rank)
        devices = {other.device for other in ranks}  # If they differ, gloo lets the ranks meet and say so.
    backend: Json = {"backend": "nccl", "device_id": device} if devices == {"cuda"} else {"backend": "gloo"}
    dist.init_process_group(store=store, rank=rank, world_size=size, timeout=patience, **backend)
    hosts = dist.new_group(backend="gloo", timeout=patience) if size > 1 else None
    return World(rank, size, device, store, hosts, patience)


def leave_world(world: World | None) -> None:
    if world is not None and world.store is not None and dist.is_initialized():
        dist.destroy_process_group()


def asked_to_stop(world: World) -> bool:
    """Whether a signal has reached any rank. It waits for them all."""
    return any(world.gather(STOP.requested))


@contextlib.contextmanager
def interrupt_together(world: World, whole_steps: bool = False) -> Iterator[Callable[[], None]]:
    """A rank that stopped mid-step would hang the others, so a signal is held until `poll` raises on all of them.

    A single rank holds it only with `whole_steps`.
    """
    if world.size == 1 and not whole_steps:
        with STOP.at_once():
            yield lambda: None
        return
    votes = []

    def poll_alone() -> None:
        if STOP.requested:
            raise StoppedBetweenSteps

    def poll_ranks() -> None:
        vote = torch.tensor([int(STOP.requested)])
        votes.append((vote, dist.all_reduce(vote, group=world.hosts, async_op=True)))
        if len(votes) > 1:
            vote, work = votes.pop(0)  # The vote of the step before, which has long arrived.
            work.wait()
            if vote:
                raise StoppedBetweenSteps

    poll = poll_alone if world.size == 1 else poll_ranks
    with stopping_on_sigterm(is_rank=world.size > 1), STOP.held():
        yield poll
        poll()  # One to send the last step's vote,
        poll()  # and one to read it.
