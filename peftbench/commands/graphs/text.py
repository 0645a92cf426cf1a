"""The tables that `peftbench graphs` prints."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from peftbench.core.flags import Json

from .measuring import EXECUTORS

GROUPS = ("part", "graph", "executor")
TIMES = ("min", "max", "mean", "stddev", "median", "iqr")
UNSTEADY = 0.1  # The IQR as a share of the median.
HOST_BOUND = 0.8  # The host's time as a share of the passes' time.
OVERFULL = 1.05  # The parts' sum as a share of the step.


def ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:,.3f}"


def aligned(rows: Sequence[Sequence[str]], names: int) -> list[str]:
    """The first `names` columns go to the left. The last cell of a short row may run over the rest."""
    size = len(rows[0])
    widths = [max(len(row[at]) for row in rows if len(row) == size or at < len(row) - 1) for at in range(size)]

    def padded(row: Sequence[str], at: int) -> str:
        spills = len(row) < size and at == len(row) - 1
        return row[at].ljust(widths[at]) if at < names or spills else row[at].rjust(widths[at])

    return ["  ".join(padded(row, at) for at in range(len(row))).rstrip() for row in rows]


def short_name(part: Json) -> str:
    return f"graph {part['graph']} {part['name']}"


def ranking(parts: list[Json], title: str) -> list[str]:
    rows = [[title, "now", "fastest", "calls", *EXECUTORS, "gain"]]
    for part in parts:
        results = [part["executors"][name] for name in EXECUTORS]
        times = [ms(one["step_seconds"]) if one["status"] == "ok" else one["status"] for one in results]
        calls = "+".join(map(str, part["calls"].values()))
        rows.append([short_name(part), part["used"], part["fastest"] or "-", calls, *times, ms(part["gain_seconds"])])
    return aligned(rows, 3) if parts else []


def steps(found: Json) -> list[str]:
    rows = [["whole step", "ms", "parts' sum", "share"]]
    for name, step in found.items():
        share = "-" if step["share"] is None else f"{step['share']:.0%}"
        figures = [ms(step["seconds"]), ms(step["parts_seconds"]), share]
        rows.append([name, *([f"failed: {step['error']}"] if step["error"] else figures)])
    return aligned(rows, 1)


def cells(figures: Json) -> list[str]:
    stats, peak, error = figures["stats"], figures["peak_allocated_bytes"], figures["error"]
    return [
        *(ms(stats[key]) for key in TIMES),
        stats["outliers"],
        f"{stats['ops']:,.1f}",
        str(stats["rounds"]),
        ms(figures.get("host_seconds")),
        "-" if peak is None else f"{peak / 2**20:,.1f}",
        f"{figures['compile_seconds']:.1f}",
        "-" if error is None else f"{error:.1e}",
    ]


def details(parts: list[Json], group_by: str) -> list[str]:
    groups: dict[str, list[Any]] = defaultdict(list)
    for part in parts:
        for number, (direction, calls) in enumerate(part["calls"].items()):
            for executor, result in part["executors"].items():
                title = {"part": short_name(part), "graph": f"graph {part['graph']}", "executor": executor}[group_by]
                if result["passes"]:
                    figures = [str(calls), *cells(result["passes"][direction])]
                    groups[title].append([short_name(part), direction, executor, *figures])
                elif number == 0:
                    groups[title].append([short_name(part), "", executor, f"failed: {result['error']}"])
    header = ["ms a call", "pass", "executor", "calls", *TIMES, "outliers", "ops/s", "rounds", "host", "peak MiB"]
    rows = [[*header, "compile s", "error"]]
    for group in groups.values():
        rows += [[""], *group]
    return aligned(rows, 3)


def is_unsteady(passes: Json) -> bool:
    return any(one["stats"]["iqr"] > UNSTEADY * one["stats"]["median"] for one in passes.values())


def is_host_bound(passes: Json) -> bool:
    host = sum(one.get("host_seconds") or 0 for one in passes.values())
    return host > HOST_BOUND * sum(one["stats"]["median"] for one in passes.values())


def doubts(part: Json) -> list[str]:
    """Why a part's times may not repeat."""
    kinds = {
        "is unsteady under {}: its IQR is over a tenth of its median. Raise --seconds, or idle the host.": is_unsteady,
        "keeps the host about as busy as the GPU under {}, so its time follows the CPU's speed.": is_host_bound,
    }
    found = {
        text: [key for key, one in part["executors"].items() if test(one["passes"])] for text, test in kinds.items()
    }
    return [f"{short_name(part)} {text.format(', '.join(names))}" for text, names in found.items() if names]


def notes(result: Json) -> list[str]:
    found = [f"graph {one['graph']} ends at a graph break: {one['break']}" for one in result["graphs"] if one["break"]]
    for part in result["parts"] + result.get("split_graphs", []):
        name, results = short_name(part), part["executors"]
        found += [f"{name} goes to inductor: {reason}" for reason in part["split_reasons"][:3]]
        found += [f"{name} has {more} more reason(s), in --output."] if (more := len(part["split_reasons"][3:])) else []
        found += [f"{name} also stands for {len(part['twins'])} like part(s)."] * bool(part["twins"])
        found += [f"{name} draws random numbers, so its error is unknown."] * part["draws_random_numbers"]
        found += [
            f"{name} is wrong under {key}: {one['error']}." for key, one in results.items() if one["status"] == "wrong"
        ]
        found += doubts(part)
    if any(one.get("cache_hits") for part in result["parts"] for one in part["executors"].values()):
        found.append(
            "Inductor's cache shortened some compile times. TORCHINDUCTOR_FORCE_DISABLE_CACHES=1 turns it off."
        )
    if any((step["share"] or 0) > OVERFULL for step in result["steps"].values()):
        found.append("The parts add up to more than a step. Small ones take longer when timed alone, as do noisy ones.")
    if (result["config"] or {}).get("var_seq_length"):
        found.append("Every step here is the first batch, so the figures are for its length alone.")
    return found


def tables(result: Json, group_by: str) -> str:
    if group_by not in GROUPS:
        raise ValueError(f"group_by is {group_by!r}. Choose from {', '.join(GROUPS)}.")
    blocks = [ranking(result["parts"], "ms a step"), ranking(result.get("split_graphs", []), "split graphs")]
    blocks += [steps(result["steps"]), details(result["parts"], group_by), notes(result)]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)
