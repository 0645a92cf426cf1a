"""The charts of speed, other than throughput: step times, scaling, and where a step's time goes."""

import statistics
import textwrap
from collections import Counter

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..compare.names import grouped
from ..stored_run import Run
from .drawing import GREY, WIDTH, colour, grid_shape, number_point, panels, plain_numbers, stack, whiskers
from .items import Item

EFFICIENCY = "scaling_efficiency"
LINE_STYLES = ("-", "--", "-.", ":")
SPLITS = ("phases", "device")  # The ways in which a profile divides a step.


def plot_steps(axes: Axes, run: Run, line_colour: str, in_legend: bool) -> None:
    timed: list[tuple[int, float]] = []
    warmup: list[tuple[int, float]] = []
    for step, (seconds, is_warmup) in enumerate(run.steps, 1):
        points = warmup if is_warmup else timed
        points.append((step, seconds * 1e3))
    marker = "." if len(timed) < 40 else ""
    axes.plot(*zip(*timed, strict=True), marker=marker, color=line_colour, linewidth=1)
    axes.plot(*zip(*warmup, strict=True), marker="x", label="warm-up" if in_legend else "", color=GREY, linestyle="")


def steps_panel(axes: Axes, runs: list[Run], line_colour: str, in_legend: bool) -> None:
    for run in runs:
        plot_steps(axes, run, line_colour, in_legend and run is runs[0])
    milliseconds = [seconds * 1e3 for run in runs for seconds, _ in run.steps]
    if min(milliseconds) > 0 and max(milliseconds) > 10 * min(milliseconds):  # A compile would flatten the rest.
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.1 * max(milliseconds) or 1)
    plain_numbers(axes.yaxis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def steps(figure: Figure, items: list[Item]) -> None:
    lines, columns = grid_shape(len(items), most_columns=3 if len(items) <= 9 else 4)
    figure.set_size_inches(WIDTH, 0.6 + 5.7 / max(columns, 3) * lines)
    for number, item in enumerate(items, 1):
        axes = figure.add_subplot(lines, columns, number)
        steps_panel(axes, item.row.good[:10], colour(item.colour_number), in_legend=number == 1)
        axes.set_title(textwrap.fill(item.name(length=110), 130 // columns, break_on_hyphens=False), size=8)
    figure.supylabel("ms a step", size=9)
    figure.legend(loc="outside lower center", ncols=2, title="step, in each run")


def ranks_of(item: Item) -> int:
    return item.row.options["devices"]


def plot_scaling(axes: Axes, family: list[Item], reference: int, line_style: str) -> None:
    """One job's rows, with a line through the fastest on each number of ranks."""
    by_ranks = grouped(family, ranks_of)
    ranks = sorted(by_ranks)
    best = [max(item.figures[EFFICIENCY] for item in by_ranks[count]) for count in ranks]
    name = next((item.name() for item in family if item.row.number == reference), f"#{reference}")
    line_colour = colour(family[0].colour_number)
    axes.plot(ranks, best, color=line_colour, linestyle=line_style, label=f"against {name}")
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
    drawn: Counter[str] = Counter()  # Jobs with one recipe share its colour.
    for reference, family in families.items():
        recipe = family[0].recipe
        plot_scaling(axes, family, reference, LINE_STYLES[drawn[recipe] % len(LINE_STYLES)])
        drawn[recipe] += 1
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
