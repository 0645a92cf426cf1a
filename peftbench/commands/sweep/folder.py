"""A sweep's folder: what it is to hold, and what is still missing."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from peftbench.core.command_line import repeat_command
from peftbench.core.errors import InputError
from peftbench.core.flags import Json
from peftbench.core.options import Options
from peftbench.core.output import strict, writable_folder

from .. import stored
from ..compare.rows import key_of
from . import grid


@dataclass
class Configuration:
    name: str
    given: Json
    config: Json  # As a run resolves it. It stands for a trial that has no result.
    command: str
    repeats: int


class Trial(NamedTuple):
    configuration: Configuration
    repeat: int  # From 1.

    @property
    def name(self) -> str:
        return f"{self.configuration.name}.{self.repeat}"


def new_name(given: Json, varying: Sequence[str]) -> str:
    """Only letters, digits and a few signs of a user's values reach a file's name. The hash keeps it unique."""
    values = (name if given[name] is True else f"{name}={given[name]}" for name in varying if name in given)
    words = re.sub(r"[^A-Za-z0-9=.+_]+", "-", "+".join(re.sub(r"=.*/(?=.)", "=", value) for value in values))
    return f"{words[:100] or 'trial'}-{hashlib.sha256(key_of(given).encode()).hexdigest()[:10]}"


def run_order(items: Sequence[Any], repeats: int) -> list[tuple[Any, int]]:
    """Every item once, then again. A round and its reverse cancel a steady drift; each such pair starts elsewhere."""
    order = []
    for number in range(repeats):
        start = number // 2 * len(items) // ((repeats + 1) // 2)
        order += [(item, number + 1) for item in [*items[start:], *items[:start]][:: -1 if number % 2 else 1]]
    return order


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.configurations: dict[str, Configuration] = {}
        self.read()

    def read(self) -> None:
        if (self.path / stored.MANIFEST).exists():
            for one in stored.read_manifest(self.path):
                fields = (one[key] for key in ("name", "given", "config", "command", "repeats"))
                self.configurations[key_of(one["given"])] = Configuration(*fields)
        elif any(self.path.glob("results/*")):
            raise InputError(f"{self.path / 'results'} has files, but there is no {stored.MANIFEST}. Change --out.")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        for name in ("results", "logs"):
            writable_folder(self.path / name, "--out")
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(f"Another sweep is at work in {self.path}. Wait for it, or change --out.") from error
        with lock:
            self.read()
            yield

    def require_device(self, device: str, among: Iterable[Configuration]) -> None:
        if other := next((one.config["device"] for one in among if one.config["device"] != device), None):
            raise InputError(
                f"{self.path} holds trials for {other}, and these would run on {device}. "
                "Change --out, or go on as the sweep began: on such a machine, or with its --slurm flags."
            )

    def add(self, given: Json, options: Options, repeats: int, varying: Sequence[str]) -> Configuration:
        given = grid.tidy(given)
        new = Configuration(new_name(given, varying), given, vars(options), repeat_command(options), repeats)
        found = self.configurations.setdefault(key_of(given), new)
        self.require_device(options.device, [found])
        found.repeats = max(found.repeats, repeats)
        return found

    def save(self) -> None:
        manifest = {"sweep_schema_version": 1, "configurations": list(map(asdict, self.configurations.values()))}
        replace_file(self.path / stored.MANIFEST, manifest)

    def result_path(self, trial: Trial) -> Path:
        return stored.result_path(self.path, trial.configuration.name, trial.repeat)

    def log_path(self, trial: Trial) -> Path:
        return self.path / "logs" / f"{trial.name}.log"

    def outcome(self, trial: Trial) -> stored.Run | None:
        path = self.result_path(trial)
        return stored.read_run(path) if path.exists() else None

    def runs(self, trials: Sequence[Trial]) -> list[stored.Run]:
        return [
            self.outcome(trial) or stored.not_run(self.result_path(trial), asdict(trial.configuration))
            for trial in trials
        ]


def replace_file(path: Path, content: Json) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_text(json.dumps(strict(content), indent=1) + "\n")
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Make room, and run the sweep again.") from error
