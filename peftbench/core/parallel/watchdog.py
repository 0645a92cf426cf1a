"""Watchdog."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
import threading
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..failures import (
    ECHO_SECONDS,
    REPORT_SECONDS,
    TICK_SECONDS,
    WATCHED_PHASES,
    RankFailure,
    death_text,
    report_failure,
)
from ..options import Options
from ..result import Report
from .world import World


class Watchdog:
    """Ends this rank when any rank fails, dies or stalls. It has threads, since the main one may be in a collective."""

    def __init__(self, world: World, report: Report) -> None:
        store: Any = world.store
        self.store = store.clone()  # NCCL can block the first connection.
        self.world, self.report = replace(world, store=self.store), report
        self.timeout = Options(**report.result["config"]).stall_timeout
        self.leaving = threading.Event()  # Set once the main thread is free, and can end the rank itself.
        self.left, self.ticks_unanswered = threading.Event(), 0
        self.stdout, self.stdout_fd = sys.stdout, os.dup(1)
        self.signals, self.wakeup = os.pipe()
        self.threads = [threading.Thread(target=job, daemon=True) for job in (self.listen, self.patrol, self.guard)]

    def __enter__(self) -> Watchdog:
        os.set_blocking(self.wakeup, False)
        self.old_wakeup = signal.set_wakeup_fd(self.wakeup)  # A handler alone would wait for the main thread.
        self.old_handler = signal.signal(signal.SIGTERM, lambda *_: None)
        self.goodbye: Any = dist.irecv(torch.zeros(1), (self.world.rank - 1) % self.world.size, self.world.hosts)
        os.register_at_fork(after_in_child=lambda: None if self.leaving.is_set() else self.restore_signals())
        self.post()
        for thread in self.threads:
            thread.start()
        return self

    def restore_signals(self) -> None:
        signal.signal(signal.SIGTERM, self.old_handler)
        signal.set_wakeup_fd(self.old_wakeup)

    def __exit__(self, *_: Any) -> None:
        self.leaving.set()
        self.left.set()
        self.say_goodbye()
        self.restore_signals()
        for thread in self.threads:
            thread.join(20)
        for descriptor in (self.signals, self.wakeup, self.stdout_fd):
            os.close(descriptor)

    def say_goodbye(self) -> None:
        with contextlib.suppress(RuntimeError):
            sent: Any = dist.isend(torch.zeros(1), (self.world.rank + 1) % self.world.size, self.world.hosts)
            sent.wait(timedelta(seconds=10))

    def end(self, failure: RankFailure | None) -> None:
        if failure is not None:
            os.dup2(self.stdout_fd, 1)
            sys.stdout = self.stdout
            report_failure(failure, self.report, self.world)
        if not self.leaving.is_set():
            self.say_goodbye()
            os._exit(1)

    def listen(self) -> None:
        """Each rank waits for the goodbye of the one before it. A process that dies closes its sockets instead."""
        try:
            self.goodbye.wait(timedelta(days=365))
        except RuntimeError:
            self.end(RankFailure((self.world.rank - 1) % self.world.size, death_text(None), died=True))

    def patrol(self) -> None:
        last, since, rank = None, time.monotonic(), self.world.rank
        try:
            while not self.leaving.is_set() and not self.store.check(["reported"]):
                if (progress := self.post()) != last:
                    last, since = progress, time.monotonic()
                elif time.monotonic() - since > self.timeout and (stall := self.find_stall(progress)):
                    return self.end(stall)
                signalled = select.select([self.signals], [], [], TICK_SECONDS)[0]
                if signalled and signal.SIGTERM in os.read(self.signals, 64):
                    self.leaving.wait(ECHO_SECONDS / 2)
                    return self.end(RankFailure(rank, f"Killed by SIGTERM in {self.report.phase}."))
        except dist.DistError:
            if self.leaving.wait(ECHO_SECONDS * (rank > 0)):
                return None
            return self.end(RankFailure(None, "The launcher is gone. Its log may say why.") if rank == 0 else None)
        return self.end(None)

    def guard(self) -> None:
        """A frozen store blocks every thread that calls it. Then the first rank of each node reports alone."""
        leads = os.environ.get("LOCAL_RANK", "0") == "0"
        while not self.left.wait(TICK_SECONDS):
            self.ticks_unanswered += 1  # Ticks, and not the clock: a held GIL stops all threads alike.
            if self.ticks_unanswered * TICK_SECONDS > max(self.timeout, REPORT_SECONDS) + ECHO_SECONDS * (not leads):
                self.world = replace(self.world, store=None)
                self.leaving.clear()
                message = "The head node is frozen or cut off: its store does not answer, and --stall-timeout ran out."
                self.end(RankFailure(None, message) if leads else None)

    def post(self) -> tuple[int, str, int]:
        """Tell the others where this rank is. Returns its progress: collectives begun, phase and passes."""
        meshes = list(self.world.meshes.values())
        groups: set[Any] = {dist.group.WORLD, self.world.hosts, *(g for mesh in meshes for g in mesh.get_all_groups())}
        begun, phase = sum(group._get_sequence_number_for_group() for group in groups), self.report.phase
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        where = f"{phase}, at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        self.store.set(f"state {self.world.rank}", json.dumps([begun, where, time.monotonic()]))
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
        begun, rank, where = min((state[0], rank, state[1]) for rank, state in enumerate(map(json.loads, after)))
        limit = f"--stall-timeout {self.timeout} s ran out; raise it if the work is only slow."
        if begun == progress[0] and progress[1] not in WATCHED_PHASES:  # This rank waits for no other.
            return None
        if silent := [rank for rank, state in enumerate(before) if state == after[rank]]:
            return RankFailure(silent[0], f"Stalled and silent, as a stopped or cut-off process is. {limit}")
        if begun < progress[0]:
            return RankFailure(rank, f"Stalled in {where}, while other ranks waited. {limit}")
        if all(json.loads(state)[0] == begun for state in after):
            return RankFailure(None, f"All ranks stalled in {where}. On GPUs, NCCL_DEBUG=INFO may show why. {limit}")
        return None
