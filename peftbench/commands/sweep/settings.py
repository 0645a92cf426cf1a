"""The sweep's own flags, from the command line and the top of a sweep file."""

import argparse
import sys
from collections.abc import Sequence

from peftbench.core.derived import under_launcher
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, Parser, number

from . import grid, slurm

TIMEOUT_SECONDS = 1800
SLURM_ONLY = (
    "nodes",
    "gpus_per_node",
    "cpus_per_rank",
    "partition",
    "time",
    "qos",
    "account",
    "max_jobs",
    "sbatch",
    "wait",
)
BEST_ONLY = ("memory_budget", "global_batch")


def build_parser() -> Parser:
    text, formatter = sys.modules[str(__package__)].__doc__, argparse.RawDescriptionHelpFormatter
    parser = Parser("peftbench sweep", description=text, formatter_class=formatter, allow_abbrev=False)
    add, count = parser.add_argument, number(int, 1, 10**6)
    add("file", nargs="?", metavar="FILE", help="a grid in TOML; flags on the command line win")
    add("--out", metavar="DIR", help="the folder for results and logs")
    add(
        "--repeats",
        type=number(int, 1, 10**4),
        metavar="N",
        help="runs of each (default: 1; of --best's finalists, 3)",
    )
    add("--exclude", nargs="+", action="append", default=[], metavar="NAME=VALUE", help="leave out what matches all")
    add("--timeout", type=number(float, 0.1), metavar="SECONDS", help=f"for a trial (default: {TIMEOUT_SECONDS})")
    add("--max-trials", type=count, metavar="N", help="start no more than this now")
    add("--cold-caches", action="store_true", help="give each trial empty compile caches")
    add("--retry-failed", action="store_true", help="run failed trials again")
    add("--dry-run", action="store_true", help="check and list the trials")
    add("--yes", action="store_true", help="do not ask about a large grid")
    add("--output", metavar="FILE", help="write the table there too, as .txt, .md, .csv or .json")
    add = parser.add_argument_group("search").add_argument
    add("--best", action="store_true", help="find the fastest batch size, backend, kernels, loss and checkpointing")
    add("--memory-budget", type=number(float, 1e-6), metavar="GIB", help="of a device (default: all that it has)")
    add("--global-batch", type=count, metavar="ROWS", help="keep a step at this many rows, over all ranks")
    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="submit the trials as job arrays")
    add("--nodes", type=count, nargs="+", metavar="N", help="run on this many whole nodes, in place of --devices")
    add("--gpus-per-node", type=count, default=8, metavar="N", help="(default: 8)")
    add("--cpus-per-rank", type=count, default=4, metavar="N", help="(default: 4)")
    add("--partition", metavar="NAME")
    add("--time", type=slurm.seconds_of, metavar="TIME", help="of a job, as sbatch takes it (default: by --timeout)")
    add("--qos", metavar="NAME")
    add("--account", metavar="NAME")
    add("--max-jobs", type=count, metavar="N", help="at once")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="another, such as --sbatch=--mem=200G")
    add("--wait", action="store_true", help="until the jobs end, then print the table")
    for action in dict.fromkeys(grid.script_flags().values()):
        how = {"action": "extend", "nargs": "*" if action.nargs == 0 else "+", "help": argparse.SUPPRESS}
        add(*action.option_strings, dest=f"axis {action.dest}", **how)  # type: ignore[arg-type]
    return parser


def flags_from_file(path: str, table: Json, known: Sequence[str]) -> list[str]:
    flags = []
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in known or name in ("file", "exclude") or isinstance(value, dict):
            raise InputError(f"In {path}: {key} is no setting of a sweep. The script's flags go under [flags].")
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            flags += [flag] * value
        elif name == "nodes" and isinstance(value, list):
            flags += [flag, *map(str, value)]
        else:
            flags += [f"{flag}={one}" for one in (value if isinstance(value, list) else [value])]
    return flags


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, grid.Grid]:
    parser, asked = build_parser(), grid.Grid()
    own = parser.parse_args(argv)
    if own.file is not None:
        asked, table = grid.read_file(own.file)
        own = parser.parse_args(argv, parser.parse_args(flags_from_file(own.file, table, list(vars(own)))))
    axes = {name[5:]: values for name, values in vars(own).items() if name.startswith("axis ") and values is not None}
    asked.overrides = grid.axes_of({name: values or ["on"] for name, values in axes.items()})
    asked.exclusions += map(grid.exclusion_of, own.exclude)
    changed = [name for name, value in vars(own).items() if value != parser.get_default(name)]
    stray = [(name, "slurm") for name in changed if name in SLURM_ONLY and not own.slurm]
    stray += [(name, "best") for name in changed if name in BEST_ONLY and not own.best]
    own.repeats = own.repeats or (3 if own.best else None)
    refusals = {
        **{f"--{name.replace('_', '-')} needs --{needed}.": True for name, needed in stray},
        "--out is needed: the folder for the results.": not own.out and not own.dry_run,
        "a sweep starts its own ranks. Run it without torchrun, and give --devices.": under_launcher(),
        "--best chooses each trial by the last. Run it inside an allocation, without --slurm.": own.best and own.slurm,
        f"--best keeps {own.repeats} trials for its finalist. Raise --max-trials, or lower --repeats.": (
            own.best and own.max_trials and own.max_trials <= own.repeats
        ),
        "--nodes sets --devices. Drop one.": own.nodes and "devices" in axes,
        "--time must be at least 2 minutes, and longer than --timeout.": (
            own.time is not None and (own.time < 120 or own.time <= (own.timeout or 0))
        ),
    }
    for message in (message for message, applies in refusals.items() if applies):
        parser.error(message)
    if own.nodes:
        asked.overrides["devices"] = [nodes * own.gpus_per_node for nodes in own.nodes]
    own.timeout = own.timeout or (max(own.time - slurm.START_SECONDS, own.time / 2) if own.time else TIMEOUT_SECONDS)
    own.out = own.out or "."
    return own, asked
