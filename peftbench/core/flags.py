"""How a flag is declared and parsed. The flags themselves are in options.py."""

from __future__ import annotations

import argparse
import contextlib
import enum
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .errors import InputError
from .redact import redacted

Json = dict[str, Any]
ANY_VALUE = ...  # In a flag's `addons`, for the add-on that every value but None turns on.


class UsageError(InputError):
    """The flags are wrong on any machine."""


class Affects(enum.Flag):
    """What a flag changes. The commands and checkpoints derive their lists of flags from this."""

    NOTHING = 0  # Runs that differ only in such flags are repeats.
    STEPS = enum.auto()  # The timed steps, in a way that none of the others names.
    SHAPE = enum.auto()  # Which base model it is.
    MODEL = enum.auto()  # How the model is built. A sweep tries each such model before it starts.
    DATA = enum.auto()  # The rows. A sweep reads each such data set first, and a resumed run warns of a change.
    WORK = enum.auto()  # What a token costs, so that speeds on either side of it are not of one job.
    UPDATE = enum.auto()  # What a step does to the weights. A resumed run warns of a change.
    LAYOUT = enum.auto()  # How the job is spread over the ranks.


@dataclass
class Flag:
    """A field of `Options`. Read from options that lack it, such as an older result's, it gives its default."""

    default: Any  # False makes it a switch.
    help: str
    affects: Affects
    kind: Callable[[str], Any] | tuple[str, ...] = str  # A parser of its value, or its choices.
    metavar: str | None = None
    alias: str | None = None
    release: int = 1  # The first that has it. An abbreviation keeps the meaning that it had in an earlier one.
    addons: dict[Any, str] = field(default_factory=dict)  # By its value, the add-on that then runs in the steps.
    per_node: bool = False  # Whether the nodes of a job may each give their own value.
    in_command: bool = True  # Whether the command that repeats a run has it.
    in_graphs: bool = True  # Whether `peftbench graphs` takes it.
    in_peers: bool = False  # Whether every contender of `peftbench peers` can follow it.

    def __get__(self, _options: object, _owner: type) -> Any:
        if isinstance(self.default, str) and callable(self.kind):
            return self.kind(self.default)
        return self.default

    def argparse_settings(self) -> Json:
        if self.default is False:
            return {"action": "store_true"}
        if isinstance(self.kind, tuple):
            return {"default": self.default, "type": str.lower, "choices": self.kind}
        return {"default": self.default, "type": self.kind, "metavar": self.metavar}

    def help_with_default(self) -> str:
        return self.help if self.default is None or self.default is False else f"{self.help} (default: {self.default})"


class Heading(str):
    """In `Options`, the title under which --help lists the flags that follow."""


class NotGiven(str):
    """A default that can be told from the same text on a command line, until the options are resolved."""


def as_it_is(text: str) -> str:
    """A parser that lets a `NotGiven` through, where `str` would make plain text of it."""
    return text


def declare(*arguments: Any, **settings: Any) -> Any:
    """A `Flag`, typed so that it can stand for a field of any type."""
    return Flag(*arguments, **settings)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def number(kind: type, low: float, below: float = math.inf) -> Callable[[str], Any]:
    """A parser of an int or a float in that range."""
    wanted = "a whole number" if kind is int else "a number"
    limits = f"at least {low} and below {below}" if below < math.inf else f"at least {low}"

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if low <= value < below:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} of {limits}")

    return parse


def name_list(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("give one or more names, separated by commas")
    return names


def as_flags(values: Json) -> list[str]:
    """The words of a command line that gives these values."""
    words = []
    for name, value in values.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        if value is True:
            words.append(flag_name(name))
        elif value is False:
            words.append(flag_name(f"no_{name}"))
        elif text.startswith("-"):  # As a word of its own, it would be read as a flag.
            words.append(f"{flag_name(name)}={text}")
        else:
            words += [flag_name(name), text]
    return words


def exit_with_usage_error(message: str) -> NoReturn:
    print(f"Error: {redacted(message)}\nSee --help for the options.", file=sys.stderr)
    sys.exit(2)


@contextlib.contextmanager
def exiting_on_usage_errors() -> Iterator[None]:
    """For a command line. Code that is called from Python lets the error through."""
    try:
        yield
    except UsageError as error:
        exit_with_usage_error(str(error))


class Parser(argparse.ArgumentParser):
    """Ends the program on bad flags, with two lines and status 2."""

    def error(self, message: str) -> NoReturn:
        exit_with_usage_error(message)


class RaisingParser(Parser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)
