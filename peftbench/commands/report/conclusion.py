"""What the report opens with: for each model, the fastest recipe, by how much, and at what memory and cost."""

from dataclasses import dataclass

from peftbench.core.derived import job_size
from peftbench.core.options import Options

from ..compare import cost_text, noise, tables
from ..compare.caveats import unlike_work
from ..compare.names import grouped
from ..compare.rows import MODEL
from ..stored_run import JOB_DIFFERS
from .items import Item


@dataclass(frozen=True)
class Outcome:
    """Of rows that do the same work."""

    fastest: Item
    reference: Item | None = None  # Its baseline; or the next fastest, if it is the baseline itself.
    ratio: noise.Estimate | None = None  # Over the reference.
    rivals: tuple[Item, ...] = ()  # Those that it is not clearly faster than.
    cheaper: Item | None = None  # The cheapest, if a lower price clearly makes up for its speed.

    @property
    def margin(self) -> str:
        if self.reference is None or self.ratio is None:
            return "nothing to compare it with"
        text = f"{self.ratio.value:.2f}\N{MULTIPLICATION SIGN} {self.reference.short_name}"
        if self.ratio.low is not None:
            text += f" ({self.ratio.low:.2f} to {self.ratio.high:.2f})"
        if self.rivals:
            names = [rival.short_name for rival in self.rivals if rival is not self.reference]
            if len(names) < len(self.rivals):
                names.insert(0, "that")
            text += f"; not clearly ahead of {', nor of '.join(names[:3])}"
        if len(self.rivals) > 3:
            text += f" and {len(self.rivals) - 3} more"
        return text

    @property
    def warned_rows(self) -> list[int]:
        """Those of the two whose runs have a warning, which may be why the margin is what it is."""
        both = filter(None, (self.fastest, self.reference))
        return [item.row.number for item in both if warning_codes(item) - {JOB_DIFFERS}]

    @property
    def job_differs(self) -> bool:
        return JOB_DIFFERS in warning_codes(self.fastest)

    @property
    def price(self) -> str:
        figures = self.fastest.figures
        if figures["price_per_gpu_hour"] is None:
            return ""
        origin = "the run's price" if figures["price_from"] == "run" else "the report's --price"
        return f"at {figures['price_per_gpu_hour']:g} a GPU-hour, {origin}"

    @property
    def devices(self) -> str:
        """Those that an epoch's hours are for."""
        options = Options(**self.fastest.row.options)
        count = job_size(options)
        kind = "GPU" if options.device == "cuda" else "CPU rank"
        return f"on {count} {kind}" if count == 1 else f"on {count:,} {kind}s"

    @property
    def total(self) -> str:
        """Of the run's --epochs."""
        figures = self.fastest.figures
        if figures["epochs"] in (None, 1):
            return ""
        text = f"{figures['epochs']:g} epochs: {cost_text.time_cell(figures, 'total_hours')}"
        cost = cost_text.money_cell(figures, "total_cost")
        return f"{text}, costing {cost}" if cost else text

    def cell(self, heading: str) -> str:
        return tables.cells(self.fastest.figures, set())[heading]

    @property
    def differs_in_ranks(self) -> bool:
        """The larger job may then be the slower per GPU, and still end sooner."""
        ranks = ("devices", "simulate_world_size")
        return self.reference is not None and self.reference.row.values(ranks) != self.fastest.row.values(ranks)

    @property
    def memory_change(self) -> str:
        """Against the reference, on a GPU."""
        peak = self.fastest.figures["peak_allocated_bytes"]
        before = self.reference and self.reference.figures["peak_allocated_bytes"]
        return f"{peak / before - 1:+.0%}" if peak and before else ""


def warning_codes(item: Item) -> set[str]:
    return {warning["code"] for warning in item.figures["warnings"]}


def are_comparable(item: Item, other: Item) -> bool:
    """A simulated rank leaves out communication."""
    return item.figures["simulated"] == other.figures["simulated"] and not unlike_work(item.row, other.row)


def by_work(items: list[Item]) -> list[list[Item]]:
    groups: list[list[Item]] = []
    for item in items:
        if alike := next((group for group in groups if are_comparable(item, group[0])), None):
            alike.append(item)
        else:
            groups.append([item])
    return groups


def cheaper_than(fastest: Item, others: list[Item], run_noise: float) -> Item | None:
    priced = [other for other in others if other.figures["price_per_gpu_hour"]]
    if not priced or not fastest.figures["price_per_gpu_hour"]:
        return None
    cheapest = min(priced, key=lambda item: item.figures["cost_per_million_tokens"])
    lead = noise.ratio(fastest.row.speeds, cheapest.row.speeds, run_noise)
    price_ratio = fastest.figures["price_per_gpu_hour"] / cheapest.figures["price_per_gpu_hour"]
    return cheapest if lead.high is not None and lead.high < price_ratio else None


def outcome_of(items: list[Item], run_noise: float) -> Outcome:
    fastest, *others = sorted(items, key=lambda item: -item.row.speeds.mean)
    if not others:
        return Outcome(fastest)
    ratios = {other.row: noise.ratio(fastest.row.speeds, other.row.speeds, run_noise) for other in others}
    reference = next((other for other in others if other.row is fastest.row.baseline), others[0])
    rivals = tuple(other for other in others if noise.verdict(ratios[other.row]) != "faster")
    return Outcome(fastest, reference, ratios[reference.row], rivals, cheaper_than(fastest, others, run_noise))


def sound_items(items: list[Item]) -> list[Item]:
    """A broken loss cannot win."""
    return [item for item in items if item.row.good and not item.row.diverged]


def ranked_groups(items: list[Item]) -> list[list[Item]]:
    """A row that is alone in its work is left out, unless its model has nothing else."""
    found = []
    for of_model in grouped(sound_items(items), lambda item: item.row.values(MODEL)).values():
        groups = by_work(of_model)
        contests = [group for group in groups if len(group) > 1]
        found += contests or groups
    return found


def outcomes(items: list[Item], run_noise: float) -> list[Outcome]:
    return [outcome_of(group, run_noise) for group in ranked_groups(items)]


def unranked_rows(items: list[Item]) -> list[int]:
    ranked = {item.row for group in ranked_groups(items) for item in group}
    return sorted(item.row.number for item in sound_items(items) if item.row not in ranked)


def models_without_outcome(items: list[Item], found: list[Outcome]) -> list[str]:
    covered = {outcome.fastest.row.values(MODEL) for outcome in found}
    left = [item for item in items if item.row.values(MODEL) not in covered]
    return list(dict.fromkeys(item.model or str(item.row.options["model"]) for item in left))


def headline(found: list[Outcome]) -> str:
    """One sentence, if one recipe clearly wins everywhere, and against one other."""
    ratios = sorted(outcome.ratio.value for outcome in found if outcome.ratio and not outcome.rivals)
    pairs = {(outcome.fastest.short_name, outcome.reference.short_name) for outcome in found if outcome.reference}
    has_doubts = any(outcome.fastest.doubts for outcome in found)
    if len(pairs) != 1 or len(ratios) < len(found) or has_doubts:
        return ""
    [(fastest, reference)] = pairs
    where = {1: "", 2: " in both comparisons"}.get(len(found), f" in all {len(found)} comparisons")
    span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (ratios[0], ratios[-1])))
    each = " per GPU" if any(outcome.differs_in_ranks for outcome in found) else ""
    return f"The fastest{each}{where} is {fastest}, at {span} times the speed of {reference}."
