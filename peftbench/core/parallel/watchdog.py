"""Ends every rank, with one report, when any rank fails, dies or stalls."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import threading
import time
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..compat.pytorch import collectives_begun, main_thread_place
from ..derived import local_rank
from ..errors import RankFailure, death_text
from ..failures import KNOCK_ON_SECONDS, report_failure
from ..result import Report
from ..signals import STOP, STOP_SIGNALS, stopping_on_sigterm
from .world import World

TICK_SECONDS = 0.5
REPORT_SECONDS = 30  # No report of a failure takes longer.
WATCHED_PHASES = ("the link probe", "the warm-up steps", "the timed steps")  # In others, all may be busy for long.


class Watchdog:
    """Each rank has one. It works in threads, since the main one may be stuck in a collective."""

    def __init__(self, world: World, report: Report) -> None:
        store: Any = world.store
        self.store = store.clone()  # NCCL can block the first connection.
        self.world = replace(world, store=self.store)
        self.report = report
        self.timeout = report.options.stall_timeout
        self.leaving = threading.Event()  # Set once the main thread is free, and can end the rank itself.
        self.left = threading.Event()
        self.ticks_unanswered = 0
        self.taken_signals = contextlib.ExitStack()
        self.signals, self.wakeup = os.pipe()
        self.threads = [threading.Thread(target=job, daemon=True) for job in (self.listen, self.patrol, self.guard)]

    @property
    def previous_rank(self) -> int:
        return (self.world.rank - 1) % self.world.size

    def __enter__(self) -> Watchdog:
        os.set_blocking(self.wakeup, False)
        self.old_wakeup = signal.set_wakeup_fd(self.wakeup)  # A handler alone would wait for the main thread.
        self.taken_signals.enter_context(stopping_on_sigterm(is_rank=True))
        self.goodbye: Any = dist.irecv(torch.zeros(1), self.previous_rank, self.world.hosts)
        os.register_at_fork(after_in_child=lambda: None if self.leaving.is_set() else self.restore_signals())
        self.post()
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.leaving.set()
        self.left.set()
        self.say_goodbye()
        self.restore_signals()
        for thread in self.threads:
            thread.join(20)
        for descriptor in (self.signals, self.wakeup):
            os.close(descriptor)

    def restore_signals(self) -> None:
        self.taken_signals.close()
        signal.set_wakeup_fd(self.old_wakeup)

    def say_goodbye(self) -> None:
        with contextlib.suppress(RuntimeError):
            sent: Any = dist.isend(torch.zeros(1), (self.world.rank + 1) % self.world.size, self.world.hosts)
            sent.wait(timedelta(seconds=10))

    def end(self, failure: RankFailure | KeyboardInterrupt | None) -> None:
        """Report the failure, if this rank has one, and end the process unless the main thread will."""
        if failure is not None:
            report_failure(failure, self.report, self.world)
        if not self.leaving.is_set():
            self.say_goodbye()
            os._exit(1)

    def listen(self) -> None:
        """Each rank waits for the goodbye of the one before it. A process that dies closes its sockets instead."""
        try:
            self.goodbye.wait(timedelta(days=365))
        except RuntimeError:
            self.end(RankFailure(self.previous_rank, death_text(None), died=True))

    def patrol(self) -> None:
        try:
            self.end(self.wait_for_trouble())
        except dist.DistError:
            if self.world.rank > 0:  # It leaves the report to rank 0.
                if not self.leaving.wait(KNOCK_ON_SECONDS):
                    self.end(None)
            elif not self.leaving.is_set():
                self.end(RankFailure(None, "The launcher is gone. Its log may say why."))

    def wait_for_trouble(self) -> RankFailure | KeyboardInterrupt | None:
        """A stall, or a signal that the main thread cannot hear. None once the run is over or reported."""
        last_progress = None
        unchanged_since = time.monotonic()
        while not self.leaving.is_set() and not self.store.check(["reported"]):
            progress = self.post()
            if progress != last_progress:
                last_progress = progress
                unchanged_since = time.monotonic()
            elif time.monotonic() - unchanged_since > self.timeout and (stall := self.find_stall(progress)):
                return stall
            if self.has_unheard_signal():
                return KeyboardInterrupt()
        return None

    def has_unheard_signal(self) -> bool:
        """Waits a tick for one. While signals are held there is work to keep, and the main thread ends the run."""
        signalled, _, _ = select.select([self.signals], [], [], TICK_SECONDS)
        if not signalled or set(os.read(self.signals, 64)).isdisjoint(STOP_SIGNALS) or STOP.holding:
            return False
        return not self.leaving.wait(KNOCK_ON_SECONDS / 2) and not STOP.holding

    def guard(self) -> None:
        """A frozen store blocks every thread that calls it. Then the first rank of each node reports alone."""
        leads_node = local_rank() == 0
        limit = max(self.timeout, REPORT_SECONDS) + (0 if leads_node else KNOCK_ON_SECONDS)
        message = "The head node is frozen or cut off: its store does not answer, and --stall-timeout ran out."
        while not self.left.wait(TICK_SECONDS):
            self.ticks_unanswered += 1  # Ticks, and not the clock: a held GIL stops all threads alike.
            if self.ticks_unanswered * TICK_SECONDS > limit:
                self.world = replace(self.world, store=None)
                self.leaving.clear()
                self.end(RankFailure(None, message) if leads_node else None)

    def post(self) -> tuple[int, str, int]:
        """Tell the others where this rank is. Returns its progress: collectives begun, phase and passes."""
        groups: set[Any] = {dist.group.WORLD, self.world.hosts}
        for mesh in list(self.world.meshes.values()):
            groups.update(mesh.get_all_groups())
        begun = sum(map(collectives_begun, groups))
        phase = self.report.phase
        state = [begun, f"{phase}, at {main_thread_place()}", time.monotonic()]
        self.store.set(f"state {self.world.rank}", json.dumps(state))
        self.ticks_unanswered = 0
        return begun, phase, self.report.passes

    def find_stall(self, progress: tuple[int, str, int]) -> RankFailure | None:
        """Blame the rank that has begun the fewest collectives, or one that no longer posts."""
        keys = [f"state {rank}" for rank in range(self.world.size)]
        before = self.store.multi_get(keys)
        for _ in range(4):
            if self.leaving.wait(TICK_SECONDS) or self.post() != progress:
                return None
        after = self.store.multi_get(keys)
        begun, places, _ = zip(*map(json.loads, after), strict=True)
        laggard = begun.index(min(begun))
        own_begun, own_phase, _ = progress
        if begun[laggard] == own_begun and own_phase not in WATCHED_PHASES:  # This rank waits for no other.
            return None
        remedy = f"--stall-timeout {self.timeout} s ran out; raise it if the work is only slow."
        silent = [rank for rank, state in enumerate(before) if state == after[rank]]
        if silent:
            return RankFailure(silent[0], f"Stalled and silent, as a stopped or cut-off process is. {remedy}")
        if begun[laggard] < own_begun:
            return RankFailure(laggard, f"Stalled in {places[laggard]}, while other ranks waited. {remedy}")
        if len(set(begun)) == 1:
            hint = "On GPUs, NCCL_DEBUG=INFO may show why."
            return RankFailure(None, f"All ranks stalled in {places[laggard]}. {hint} {remedy}")
        return None
