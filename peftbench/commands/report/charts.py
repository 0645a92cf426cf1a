"""The charts. Each function draws one from the comparison's rows, and says which rows it needs."""

import io
import re
import statistics
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from peftbench.core.errors import InputError
from peftbench.core.flags import Json

from ..compare import labels, tables
from ..compare.rows import Row

RATE = "tokens_per_second_per_gpu"
WIDTH, BAR = 10, 0.27  # Inches.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#b3a800")  # For any eyes.
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@dataclass(frozen=True)
class Item:
    row: Row
    figures: Json  # Its entry in the comparison.
    model: str
    recipe: str

    def name(self, with_model: bool = True, length: int = 56) -> str:
        model = re.sub(r"^--model (\S*/(?=\S))?", "", self.model) * with_model  # Its owner would crowd out its name.
        text = shortened(f"{model} {self.recipe}".strip() or labels.UNNAMED, length + len(model[:40]))
        return f"#{self.row.number}  {text}" + " (simulated)" * self.figures["simulated"]


def items_of(rows: list[Row], comparison: Json) -> list[Item]:
    names = labels.label_rows(rows)
    return [Item(row, entry, *name) for row, entry, name in zip(rows, comparison["rows"], names, strict=True)]


def shortened(text: str, length: int) -> str:
    text = tables.printable(text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_model(items: list[Item]) -> dict[str, list[Item]]:
    """Models' tokens are not alike, so each gets a panel; unless each has only one row."""
    groups = grouped(items, lambda item: item.model)
    return {"": items} if len(groups) == len(items) else groups


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def whiskers(figures: Json, key: str, prefix: str = "") -> list[list[float]] | None:
    low, high = figures[f"{prefix}ci95_low"], figures[f"{prefix}ci95_high"]
    return None if low is None else [[max(figures[key] - low, 0)], [max(high - figures[key], 0)]]


def plain_numbers(axis: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def name_bars(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params("y", length=0)


def panels(figure: Figure, bars: Sequence[int]) -> list[Axes]:
    """One under the other, with bars of one thickness."""
    figure.set_size_inches(WIDTH, 0.4 + sum(BAR * count + 0.6 for count in bars))
    return list(figure.subplots(len(bars), squeeze=False, height_ratios=bars)[:, 0])


def throughput(figure: Figure, items: list[Item]) -> None:
    groups, recipes = by_model(items), list(grouped(items, lambda item: item.recipe))
    for axes, (model, group) in zip(panels(figure, list(map(len, groups.values()))), groups.items(), strict=True):
        fastest = max(item.figures[RATE] or 0 for item in group) or 1
        for place, item in enumerate(group):
            found, text = item.figures, tables.cells(item.figures, set())
            end = min(found["ci95_high"] or found[RATE] or 0, 1.15 * fastest)
            if found[RATE]:
                style = {"color": colour(recipes.index(item.recipe)), "hatch": "//" * found["simulated"]}
                axes.barh(place, found[RATE], 0.7, xerr=whiskers(found, RATE), capsize=2, **style)
            failures = f", {text['runs']} runs" * (0 < found["runs"] < found["runs_planned"])
            axes.annotate(
                text["tokens/s/GPU"] + failures, (end, place), (5, 0), textcoords="offset points", va="center",
                color="black" if found[RATE] else "#b00020", bbox={"color": "white", "pad": 1},
            )  # fmt: skip
        name_bars(axes, [item.name(with_model=len(groups) == 1 and not model) for item in group])
        axes.set(xlim=(0, 1.3 * fastest), title=shortened(model, 80))
        plain_numbers(axes.xaxis)
    single = any(item.figures["runs"] == 1 for item in items)
    axes.set_xlabel("tokens/s/GPU, with 95% intervals" + " (a single run's leaves out how runs differ)" * single)


def memory(figure: Figure, items: list[Item]) -> None:
    """A panel for each model. Where some rows ran on a GPU, those on a CPU get panels of their own."""
    groups = {
        (model, key): group
        for model, alike in by_model(items).items()
        for key, group in grouped(alike, peak_key).items()
    }
    columns = min(len(groups), 2)
    lines = -(-len(groups) // columns)
    figure.set_size_inches(WIDTH, 1.5 + 3 * lines)
    for number, ((model, key), group) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(lines, columns, number)
        for item in group:
            point, fill = (item.figures[key] / 2**30, item.figures[RATE]), "none" if item.figures["simulated"] else None
            axes.errorbar(*point, whiskers(item.figures, RATE), fmt="o", color=colour(0), fillstyle=fill)
            axes.annotate(f"#{item.row.number}", point, (5, 3), textcoords="offset points")
        axes.set(xlabel=f"{'host peak' if 'host' in key else 'peak allocated'}, GiB", title=shortened(model, 55))
        axes.set_xlim(0, 1.15 * max(item.figures[key] for item in group) / 2**30)
        axes.set(ylabel="tokens/s/GPU", ylim=(0, 1.15 * max(item.figures[RATE] for item in group)))
        plain_numbers(axes.yaxis)


def peak_key(item: Item) -> str:
    return "peak_allocated_bytes" if item.figures["peak_allocated_bytes"] else "host_peak_bytes"


def stack(axes: Axes, items: list[Item], parts: list[dict[str, float]]) -> None:
    starts = [0.0] * len(items)
    for number, key in enumerate(dict.fromkeys(key for one in parts for key in one)):
        sizes, label = [one.get(key, 0) for one in parts], shortened(key.rpartition("_")[0].replace("_", " "), 30)
        axes.barh(range(len(items)), sizes, 0.7, starts, color=colour(number), label=label)
        starts = [start + size for start, size in zip(starts, sizes, strict=True)]
    name_bars(axes, [item.name() for item in items])
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, borderaxespad=0, columnspacing=1, handlelength=1)


def components(figure: Figure, items: list[Item]) -> None:
    [axes] = panels(figure, [len(items)])
    runs = [max(item.row.good, key=lambda run: sum(run.components.values())) for item in items]
    unit, size = ("GiB", 2**30) if max(sum(run.components.values()) for run in runs) > 2**30 else ("MiB", 2**20)
    stack(axes, items, [{key: value / size for key, value in run.components.items()} for run in runs])
    unknown = any("activations_bytes" not in run.components for run in runs)
    axes.set_xlabel(unit + ". On a CPU, activations are not measured." * unknown)


def steps(figure: Figure, items: list[Item]) -> None:
    columns = min(len(items), 3)
    lines = -(-len(items) // columns)
    figure.set_size_inches(WIDTH, 0.6 + 1.9 * lines)
    for number, item in enumerate(items, 1):
        axes, runs = figure.add_subplot(lines, columns, number), item.row.good[:10]
        for run in runs:
            for warm, style in ((False, {"color": colour(0), "linewidth": 1}), (True, {"color": colour(5), "ls": ""})):
                points = [(at, seconds * 1e3) for at, (seconds, warmup) in enumerate(run.steps, 1) if warmup == warm]
                label = ("warm-up" if warm else "timed") * (number == 1 and run is runs[0])
                marker = "x" if warm else "." * (len(points) < 40)
                axes.plot(*zip(*points, strict=True), marker=marker, label=label, **style)
        times = [seconds * 1e3 for run in runs for seconds, _ in run.steps]
        if min(times) > 0 and max(times) > 10 * min(times):
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.1 * max(times) or 1)
        plain_numbers(axes.yaxis)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set_title(textwrap.fill(item.name(length=110), 130 // columns, break_on_hyphens=False), size=8)
    figure.supylabel("ms a step", size=9)
    figure.legend(loc="outside lower center", ncols=2, title="step, in each run")


def scaling(figure: Figure, items: list[Item]) -> None:
    figure.set_size_inches(WIDTH, 4.5)
    axes, key = figure.subplots(), "scaling_efficiency"
    for number, (reference, family) in enumerate(grouped(items, lambda item: item.figures["scaling_row"]).items()):
        fastest = [max(alike, key=lambda item: item.figures[key]) for alike in grouped(family, ranks_of).values()]
        line = sorted((ranks_of(item), item.figures[key]) for item in fastest)
        names = (item.name() for item in family if item.row.number == reference)
        axes.plot(*zip(*line, strict=True), color=colour(number), label=f"against {next(names, f'#{reference}')}")
        for item in family:
            point = ranks_of(item), item.figures[key]
            axes.errorbar(*point, whiskers(item.figures, key, "scaling_"), fmt="o", capsize=2, color=colour(number))
            if item.row.number != reference:
                axes.annotate(f"#{item.row.number}", point, (5, 3), textcoords="offset points")
    axes.axhline(1, color="grey", linestyle=":", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(set(map(ranks_of, items))))
    axes.set(xlabel="ranks", ylabel="speed of one rank", ylim=(0, 1.15 * max(item.figures[key] for item in items)))
    plain_numbers(axes.xaxis)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=2)


def ranks_of(item: Item) -> int:
    return item.row.options["devices"]


def shares(item: Item, split: str) -> dict[str, float]:
    """The mean over the runs that have a profile."""
    runs = [parts for run in item.row.good if sum((parts := run.splits.get(split, {})).values()) > 0]
    keys = dict.fromkeys(key for parts in runs for key in parts)
    return {key: statistics.mean(parts.get(key, 0) / sum(parts.values()) for parts in runs) for key in keys}


def profile(figure: Figure, items: list[Item]) -> None:
    groups = {split: some for split in ("phases", "device") if (some := [one for one in items if shares(one, split)])}
    for axes, (split, group) in zip(panels(figure, list(map(len, groups.values()))), groups.items(), strict=True):
        stack(axes, group, [shares(item, split) for item in group])
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("share of a profiled step")


class Chart(NamedTuple):
    title: str
    draw: Callable[[Figure, list[Item]], None]
    takes: Callable[[Item], Any]
    needs: str
    most_rows: int = 60


CHARTS = {
    "throughput": Chart("Throughput", throughput, lambda item: True, "a result"),
    "memory": Chart(
        "Throughput against memory",
        memory,
        lambda item: item.figures[peak_key(item)],
        "a run that ended well",
    ),
    "components": Chart(
        "Memory by component", components, lambda item: item.row.first.components, "a run that ended well"
    ),
    "steps": Chart("Step times", steps, lambda item: item.row.good, "a run that ended well", 36),
    "scaling": Chart("Scaling", scaling, lambda item: item.figures["scaling_row"], "one job on several --devices"),
    "profile": Chart(
        "Where a step goes",
        profile,
        lambda item: shares(item, "phases") or shares(item, "device"),
        "a run with --profile",
    ),
}


def image(name: str, items: list[Item], kind: str, heading: str = "") -> bytes:
    chart, data = CHARTS[name], io.BytesIO()
    if not (taken := list(filter(chart.takes, items))):
        raise InputError(f"The {name} chart needs {chart.needs}, and these results have none.")
    cut = f"Only the first {chart.most_rows} of {len(taken):,} rows are drawn. " * (len(taken) > chart.most_rows)
    with matplotlib.style.context(["default", STYLE | {"svg.hashsalt": name}]), warnings.catch_warnings():
        if kind == "svg":  # Its viewer brings the fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing")
        chart.draw(figure := Figure(), taken[: chart.most_rows])
        if title := textwrap.wrap(cut + heading, 140, break_on_hyphens=False, max_lines=3):
            figure.suptitle("\n".join(title), x=0.01, ha="left", size=9)
            figure.set_figheight(figure.get_figheight() + 0.2 * len(title))
        unsaid = dict.fromkeys(("Date", "Creator", "Format", "Type")) if kind == "svg" else {"Software": None}
        figure.savefig(data, format=kind, dpi=150, metadata=unsaid)
    return data.getvalue()
