"""Result."""

from __future__ import annotations

from dataclasses import dataclass, field

from loguru import logger

from .options import Json


@dataclass
class Report:
    """The result so far, which is written however the run ends, and the phase that the run is in."""

    result: Json
    phase: str = "set-up"
    passes: int = 0  # Of the steps on several ranks, for the watchdog.
    job: Json = field(default_factory=dict)  # What its checkpoints say of it.

    def warn(self, code: str, message: str) -> None:
        if {"code": code, "message": message} not in self.result["warnings"]:
            self.result["warnings"].append({"code": code, "message": message})
            if not self.result["steps"]:  # Later ones are followed at once by the summary, which lists them all.
                logger.warning(message)

    def enter(self, phase: str) -> None:
        self.phase = phase
        logger.debug(f"Starting {phase}")


EXIT_STATUS = {"ok": 0, "error": 1, "oom": 3, "check_failed": 4, "interrupted": 130}
