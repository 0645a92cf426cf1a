"""From axes on the command line or in a TOML file to the options that each configuration is given."""

import argparse
import difflib
import functools
import itertools
import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from loguru import logger

from peftbench.core.command_line import spellings
from peftbench.core.errors import InputError
from peftbench.core.file_flags import flags_of_file, read_config_file
from peftbench.core.flags import Json, flag_name
from peftbench.core.options import FAST_EXTRAS, FAST_OVERRIDES, FLAGS, FUSED_RECIPE, Options, default_options

from ..compare.rows import key_of

Axes = dict[str, list[Any]]  # The values of each flag, by its name in `Options`.
SWITCH = {"on": True, "true": True, "off": False, "false": False}
UNSET = "default"
PATH_FLAGS = ("config", "model", "dataset", "tokenizer", "save_dir", "resume", "profile")
LARGEST = 10_000  # Configurations.
MOST_TRIALS = 100_000
LARGEST_FILE = 2**20  # Bytes.
DEEPEST = 16  # Tables and lists inside each other. A sweep file needs five.
# tomllib's memory grows with the square of a key's parts.
LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){100}""")
WRONG_BRACKETS = "Write [flags] once, and [[case]] or [[exclude]] before each case or exclusion."


@functools.cache
def script_flags() -> dict[str, argparse.Action]:
    """The flags that a sweep can vary, by each of their spellings. It sets a trial's --output itself."""
    parser = argparse.ArgumentParser(add_help=False)
    actions: dict[str, argparse.Action] = {}
    for name, declared in FLAGS.items():
        if name != "output":
            settings = declared.argparse_settings()
            action = parser.add_argument(*spellings(name, declared), help=declared.help_with_default(), **settings)
            actions |= dict.fromkeys(action.option_strings, action)
    return actions


def find_flag(name: str) -> argparse.Action:
    flag = flag_name(name.lstrip("-"))
    if flag in script_flags():
        return script_flags()[flag]
    hint = "The sweep's own settings, such as repeats, go at the top of its file."
    if close := difflib.get_close_matches(flag, script_flags(), n=1, cutoff=0.75):
        hint = f"Did you mean {close[0].removeprefix('--')}?"
    raise InputError(f"{name!r} is no flag that a sweep can vary. {hint}")


def as_list(value: Any) -> list[Any]:
    """In a sweep file, one value may stand for a list of one."""
    return value if isinstance(value, list) else [value]


def switch_value(flag: str, text: str) -> bool | None:
    if text.lower() not in SWITCH:
        raise InputError(f"{flag} takes on, off or both, not {text!r}. A sweep's file goes before the flags.")
    return True if SWITCH[text.lower()] else None


def value_of(action: argparse.Action, given: Any) -> Any:
    """As the script would parse it. None leaves the flag out."""
    flag = action.option_strings[0]
    text = ",".join(map(str, as_list(given)))
    if text.lower() == UNSET:
        return None
    if action.nargs == 0:
        is_on = switch_value(flag, text)
        return bool(is_on) if action.dest in FAST_EXTRAS else is_on  # Left out, it is --fast's to choose.
    parse: Any = action.type
    try:
        if isinstance(given, (bool, dict)):
            raise argparse.ArgumentTypeError(f"{given!r} is not a number or a string")
        value = parse(text)
        if action.choices and value not in action.choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(action.choices)}")
    except argparse.ArgumentTypeError as error:
        hint = " Separate values with spaces." if "," in text else ""
        raise InputError(f"{flag}: {error}.{hint}") from error
    if action.dest == "jit_backend" and value == "torchjit":
        return "inductor"
    return os.path.expanduser(value) if action.dest in PATH_FLAGS else value  # No shell has seen a file's values.


def axes_of(table: Any) -> Axes:
    if not isinstance(table, dict):
        raise InputError(WRONG_BRACKETS)
    axes = {}
    for name, values in table.items():
        action = find_flag(name)
        if values == []:
            raise InputError(f"{name} has no values. Give one, or drop it.")
        axes[action.dest] = [value_of(action, value) for value in as_list(values)]
    return axes


def exclusion_of(pairs: Sequence[str]) -> Axes:
    table: Axes = {}
    for pair in pairs:
        name, sign, value = pair.partition("=")
        if not sign:
            raise InputError(f"--exclude takes NAME=VALUE pairs, such as jit-backend=thunder mbs=4, not {name!r}.")
        table.setdefault(name, []).append(value)
    return axes_of(table)


def effective(name: str, value: Any) -> Any:
    return default_options()[name] if value is None else value


def with_file_flags(point: Json) -> Json:
    """--config is spelled out, so that a folder needs no such file, and an edit of it gives new configurations."""
    if point.get("config") is None:
        return point
    path = read_config_file({name: getattr(Options, name) if value is None else value for name, value in point.items()})
    of_file = {name: None if value is False else value for name, value in flags_of_file(path).items()}
    return of_file | point | {"config": path}


def tidy(given: Json) -> Json:
    """Without what changes nothing, so that one configuration has one spelling. Under --fast, a default is a choice."""
    chosen = (*FAST_OVERRIDES, *FAST_EXTRAS) if given.get("fast") else ()
    defaults = default_options()
    return {
        name: value
        for name, value in given.items()
        if value is not None and name != "config" and (name in chosen or value != defaults[name])
    }


def excludes(exclusion: Axes, given: Json) -> bool:
    """--fast chooses its own recipe, so a default backend or loss does not stand for it."""

    def matches(name: str, value: Any) -> bool:
        if given.get("fast") and name in FUSED_RECIPE:
            return given.get(name) == value
        return effective(name, given.get(name)) == effective(name, value)

    return all(any(matches(name, value) for value in values) for name, values in exclusion.items())


def value_text(value: Any) -> str:
    """What `value_of` reads as that value."""
    if value is None:
        return UNSET
    if isinstance(value, bool):
        return "on" if value else "off"
    return ",".join(value) if isinstance(value, list) else str(value)


def as_pairs(given: Json) -> str:
    """In the form that --exclude takes."""
    return shlex.join(f"{name.replace('_', '-')}={value_text(value)}" for name, value in given.items())


@dataclass
class Grid:
    flags: Axes = field(default_factory=dict)
    cases: list[Axes] = field(default_factory=list)  # Each is a grid of its own, on top of `flags`.
    exclusions: list[Axes] = field(default_factory=list)
    overrides: Axes = field(default_factory=dict)  # From the command line.

    @property
    def is_empty(self) -> bool:
        """With no grid of its own, a sweep goes on with its folder's."""
        return not (self.flags or self.cases or self.overrides)

    def points(self) -> list[Json]:
        """Each has the axes of its case, with None for a flag that is left out."""
        tables = [self.flags | case | self.overrides for case in self.cases or [{}]]
        size = sum(math.prod(map(len, table.values())) for table in tables)
        if size > LARGEST:
            raise InputError(f"The grid has {size:,} configurations, and a sweep takes {LARGEST:,}. Vary less.")
        points = []
        for table in tables:
            for values in itertools.product(*table.values()):
                points.append(with_file_flags(dict(zip(table, values, strict=True))))
        distinct = {key_of(tidy(point)): point for point in self.without_excluded(points)}
        return list(distinct.values())

    def is_excluded(self, point: Json) -> bool:
        return any(excludes(exclusion, point) for exclusion in self.exclusions)

    def without_excluded(self, points: list[Json]) -> list[Json]:
        for exclusion in self.exclusions:
            if not any(excludes(exclusion, point) for point in points):
                pairs = [as_pairs({name: value}) for name, values in exclusion.items() for value in values]
                logger.warning(f"The exclusion {' '.join(pairs)} matches no configuration.")
        kept = [point for point in points if not self.is_excluded(point)]
        if not kept:
            raise InputError("The exclusions leave no configuration. Drop one.")
        return kept


def require_few_enough(configurations: int, repeats: int) -> None:
    if configurations * repeats > MOST_TRIALS:
        raise InputError(
            f"{configurations:,} configuration(s) with {repeats:,} repeat(s) are over the {MOST_TRIALS:,} trials "
            "that a sweep takes. Vary less, or lower --repeats."
        )


def nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(nests_deeper(item, levels - 1) for item in items)


def read_small_file(path: str) -> str:
    with open(path, "rb") as file:
        content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise InputError(f"{path} is over the {LARGEST_FILE // 2**20} MiB of a sweep file. Is it the right file?")
    return content.decode("utf-8-sig")


def read_toml(path: str) -> Json:
    try:
        import tomllib
    except ImportError:
        try:
            import tomli as tomllib  # type: ignore[no-redef]
        except ImportError as error:
            raise InputError("On Python 3.10, TOML needs tomli. Run: pip install tomli") from error
    too_deep = InputError(f"{path} is nested too deeply. A flag takes a value, or a list of values.")
    try:
        text = read_small_file(path)
        if LONG_DOTTED_KEY.search(text):
            raise too_deep
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except OSError as error:
        raise InputError(f"Cannot read the sweep file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    if nests_deeper(table, DEEPEST):
        raise too_deep
    return table


def axes_of_each(tables: Any) -> list[Axes]:
    """Of [[case]] or [[exclude]]."""
    if not isinstance(tables, list):
        raise InputError(WRONG_BRACKETS)
    return [axes_of(table) for table in tables]


def read_file(path: str) -> tuple[Grid, Json]:
    """The file's grid, and its settings for the sweep itself."""
    table = read_toml(path)
    try:
        if not table:
            raise InputError("it is empty. Put the script's flags under [flags].")
        cases = axes_of_each(table.pop("case", []))
        exclusions = axes_of_each(table.pop("exclude", []))
        flags = axes_of(table.pop("flags", {}))
    except InputError as error:
        raise InputError(f"In {path}: {error}") from error
    return Grid(flags, cases, exclusions), table
