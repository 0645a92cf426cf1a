"""The charts of speed: throughput, step times, scaling, and where a step's time goes."""

import statistics
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..compare import tables
from ..stored import Run
from .drawing import WIDTH, colour, grid_shape, name_bars, number_point, panels, plain_numbers, stack, whiskers
from .items import RATE, Item, by_model, grouped, shortened

EFFICIENCY = "scaling_efficiency"
SPLITS = ("phases", "device")  # The ways in which a profile divides a step.


def throughput_bar(axes: Axes, item: Item, place: int, bar_colour: str, fastest: float) -> None:
    """With its speed in words beside it; or with no bar, and why."""
    figures = item.figures
    rate = figures[RATE]
    if rate:
        hatch = "//" if figures["simulated"] else ""
        axes.barh(place, rate, height=0.7, xerr=whiskers(figures, RATE), capsize=2, color=bar_colour, hatch=hatch)
    cells = tables.cells(figures, set())
    text = cells["tokens/s/GPU"]
    if 0 < figures["runs"] < figures["runs_planned"]:
        text += f", {cells['runs']} runs"
    end = min(figures["ci95_high"] or rate or 0, 1.15 * fastest)  # A wide interval must not push the text out.
    axes.annotate(
        text,
        (end, place),
        xytext=(5, 0),
        textcoords="offset points",
        va="center",
        color="black" if rate else "#b00020",
        bbox={"color": "white", "pad": 1},
    )


def throughput(figure: Figure, items: list[Item]) -> None:
    groups = by_model(items)
    recipes = list(dict.fromkeys(item.recipe for item in items))  # Each has one colour in every panel.
    all_axes = panels(figure, [len(group) for group in groups.values()])
    for axes, (model, group) in zip(all_axes, groups.items(), strict=True):
        fastest = max(item.figures[RATE] or 0 for item in group) or 1
        for place, item in enumerate(group):
            throughput_bar(axes, item, place, colour(recipes.index(item.recipe)), fastest)
        name_bars(axes, [item.name(with_model=len(groups) == 1 and not model) for item in group])
        axes.set(xlim=(0, 1.3 * fastest), title=shortened(model, 80))
        plain_numbers(axes.xaxis)
    label = "tokens/s/GPU, with 95% intervals"
    if any(item.figures["runs"] == 1 for item in items):
        label += " (a single run's leaves out how runs differ)"
    all_axes[-1].set_xlabel(label)


def plot_steps(axes: Axes, run: Run, in_legend: bool) -> None:
    timed: list[tuple[int, float]] = []
    warmup: list[tuple[int, float]] = []
    for step, (seconds, is_warmup) in enumerate(run.steps, 1):
        points = warmup if is_warmup else timed
        points.append((step, seconds * 1e3))
    timed_label, warmup_label = ("timed", "warm-up") if in_legend else ("", "")
    marker = "." if len(timed) < 40 else ""
    axes.plot(*zip(*timed, strict=True), marker=marker, label=timed_label, color=colour(0), linewidth=1)
    axes.plot(*zip(*warmup, strict=True), marker="x", label=warmup_label, color=colour(5), linestyle="")


def steps_panel(axes: Axes, runs: list[Run], in_legend: bool) -> None:
    for run in runs:
        plot_steps(axes, run, in_legend and run is runs[0])
    milliseconds = [seconds * 1e3 for run in runs for seconds, _ in run.steps]
    if min(milliseconds) > 0 and max(milliseconds) > 10 * min(milliseconds):  # A compile would flatten the rest.
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.1 * max(milliseconds) or 1)
    plain_numbers(axes.yaxis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def steps(figure: Figure, items: list[Item]) -> None:
    lines, columns = grid_shape(len(items), most_columns=3)
    figure.set_size_inches(WIDTH, 0.6 + 1.9 * lines)
    for number, item in enumerate(items, 1):
        axes = figure.add_subplot(lines, columns, number)
        steps_panel(axes, item.row.good[:10], in_legend=number == 1)
        axes.set_title(textwrap.fill(item.name(length=110), 130 // columns, break_on_hyphens=False), size=8)
    figure.supylabel("ms a step", size=9)
    figure.legend(loc="outside lower center", ncols=2, title="step, in each run")


def ranks_of(item: Item) -> int:
    return item.row.options["devices"]


def plot_scaling(axes: Axes, family: list[Item], reference: int, line_colour: str) -> None:
    """One job's rows, with a line through the fastest on each number of ranks."""
    by_ranks = grouped(family, ranks_of)
    ranks = sorted(by_ranks)
    best = [max(item.figures[EFFICIENCY] for item in by_ranks[count]) for count in ranks]
    name = next((item.name() for item in family if item.row.number == reference), f"#{reference}")
    axes.plot(ranks, best, color=line_colour, label=f"against {name}")
    for item in family:
        point = (ranks_of(item), item.figures[EFFICIENCY])
        axes.errorbar(
            *point, yerr=whiskers(item.figures, EFFICIENCY, "scaling_"), fmt="o", capsize=2, color=line_colour
        )
        if item.row.number != reference:
            number_point(axes, item, point)


def scaling(figure: Figure, items: list[Item]) -> None:
    figure.set_size_inches(WIDTH, 4.5)
    axes = figure.subplots()
    families = grouped(items, lambda item: item.figures["scaling_row"])
    for number, (reference, family) in enumerate(families.items()):
        plot_scaling(axes, family, reference, colour(number))
    axes.axhline(1, color="grey", linestyle=":", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted({ranks_of(item) for item in items}))
    highest = max(item.figures[EFFICIENCY] for item in items)
    axes.set(xlabel="ranks", ylabel="speed of one rank", ylim=(0, 1.15 * highest))
    plain_numbers(axes.xaxis)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=2)


def shares(item: Item, split: str) -> dict[str, float]:
    """The mean over the runs that have a profile."""
    profiles = [run.splits.get(split, {}) for run in item.row.good]
    profiles = [parts for parts in profiles if sum(parts.values()) > 0]
    keys = dict.fromkeys(key for parts in profiles for key in parts)
    return {key: statistics.mean(parts.get(key, 0) / sum(parts.values()) for parts in profiles) for key in keys}


def has_profile(item: Item) -> bool:
    return any(shares(item, split) for split in SPLITS)


def profile(figure: Figure, items: list[Item]) -> None:
    groups = {}
    for split in SPLITS:
        if group := [item for item in items if shares(item, split)]:
            groups[split] = group
    all_axes = panels(figure, [len(group) for group in groups.values()])
    for axes, (split, group) in zip(all_axes, groups.items(), strict=True):
        stack(axes, group, [shares(item, split) for item in group])
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    all_axes[-1].set_xlabel("share of a profiled step")
