"""Runs `peftbench sweep` in this process, with `made_up` in place of the script."""

import json
import shlex

import made_up

from peftbench.commands import sweep
from peftbench.commands.sweep import trials

HOSTILE = "a b;$(touch pwned)'\"`x`%j"


class Sweeps:
    """Each call is a sweep into one folder, `out`. It returns the exit status, and keeps `stdout` and `stderr`."""

    def __init__(self, tmp_path, capfd, monkeypatch):
        monkeypatch.setattr(trials, "SCRIPT", made_up.__file__)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
        self.out = tmp_path / HOSTILE
        self.capfd = capfd

    def __call__(self, flags, *more):
        self.capfd.readouterr()
        status = sweep.main([*map(str, more), *shlex.split(flags), "--device", "cpu", "--out", str(self.out)])
        self.stdout, self.stderr = self.capfd.readouterr()
        return status

    def go_on(self, flags=""):
        """With no grid, so that it takes the folder's."""
        self.capfd.readouterr()
        status = sweep.main([*shlex.split(flags), "--out", str(self.out)])
        self.stdout, self.stderr = self.capfd.readouterr()
        return status

    def started(self, *keys):
        """For each trial that has started, those of its options, or of what `made_up` notes about its process."""
        log = self.out / "started.jsonl"
        lines = log.read_text().splitlines() if log.exists() else []
        return [tuple(json.loads(line)[key] for key in keys) for line in lines]
