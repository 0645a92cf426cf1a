"""The order in which --best tries configurations, and those that it need not try."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

CONTENDS = 0.9  # A recipe that is within this share of the leader at its first batch size is tried at others.
GAIN = 1.02  # Less than this from one batch size to the next ends a climb.
FINAL_SHARE, FINALISTS, FINALISTS_A_RECIPE = 0.95, 3, 2


class Recipe(NamedTuple):
    kernels: str
    jit_backend: str
    loss: str


class Point(NamedTuple):
    recipe: Recipe
    checkpointing: bool
    mbs: int

    def needs_as_much_as(self, other: "Point") -> bool:
        """Of memory. Nothing is assumed between kernels or backends."""
        mine, theirs = self.recipe, other.recipe
        alike = mine[:2] == theirs[:2] and mine.loss in (theirs.loss, "stock")
        return alike and self.mbs >= other.mbs and self.checkpointing <= other.checkpointing


class Outcome(NamedTuple):
    rate: float = 0  # Unless it ran and fits.
    too_big: bool = False


@dataclass
class Search:
    """`measure` runs a point. By an estimate, `likely` says that it fits and `possible` that it might."""

    recipes: Sequence[Recipe]  # For each kernels and backend, the leaner loss comes first.
    checkpointing: Sequence[bool]
    sizes: Sequence[int]
    full_size: int  # The smallest that should keep the device busy.
    measure: Callable[[Point], Outcome]
    likely: Callable[[Point], bool]
    possible: Callable[[Point], bool]
    outcomes: dict[Point, Outcome] = field(default_factory=dict)
    pruned: dict[Point, str] = field(default_factory=dict)
    banned: set[Point | Recipe] = field(default_factory=set)

    def outcome(self, point: Point) -> Outcome:
        if point.recipe in self.banned:
            return Outcome()
        if point in self.banned:
            return Outcome(too_big=True)
        if point not in self.outcomes:
            if any(found.too_big and point.needs_as_much_as(other) for other, found in self.outcomes.items()):
                self.pruned[point] = "a leaner configuration does not fit"
            elif not self.possible(point):
                self.pruned[point] = "plan's estimate is over the budget"
            self.outcomes[point] = Outcome(too_big=True) if point in self.pruned else self.measure(point)
        return self.outcomes[point]

    def rate(self, point: Point) -> float:
        return self.outcome(point).rate

    def first_fit(self, recipe: Recipe, checkpointing: bool, above: int) -> Point | None:
        """At the full size, or else the largest below it that fits."""
        points = [Point(recipe, checkpointing, size) for size in self.sizes if above < size <= self.full_size]
        while len(points) > 1 and not self.likely(points[-1]):
            points.pop()
        point = next((point for point in reversed(points) if not self.outcome(point).too_big), None)
        return point if point and self.rate(point) else None

    def screen(self) -> list[Point]:
        """Each kernels and backend with one loss. Checkpointing costs time, so it must buy a larger batch."""
        found: list[Point] = []
        for recipe in self.recipes:
            if not any(point.recipe[:2] == recipe[:2] for point in found):
                above = 0
                for checkpointing in sorted(self.checkpointing):
                    if point := self.first_fit(recipe, checkpointing, above):
                        found.append(point)
                        above = point.mbs
                    elif any(one.recipe == recipe and now == Outcome() for one, now in self.outcomes.items()):
                        break  # It fails, and not for memory.
        return found

    def climb(self, start: Point) -> Point:
        place, best = self.sizes.index(start.mbs), start
        for sizes in (self.sizes[place + 1 :], self.sizes[:place][::-1]):
            for point in (start._replace(mbs=size) for size in sizes):
                if self.rate(point) < GAIN * self.rate(best):
                    break
                best = point
            if best != start:
                break
        return best

    def finalists(self) -> list[Point]:
        """Measures only what no earlier call has, so it can be called again after a ban."""
        screened = sorted(self.screen(), key=self.rate, reverse=True)
        for start in (point for point in screened if self.rate(point) >= CONTENDS * self.rate(screened[0])):
            best = self.climb(start)
            for recipe in (recipe for recipe in self.recipes if recipe[:2] == best.recipe[:2]):
                if self.rate(other := best._replace(recipe=recipe)) > self.rate(best):
                    self.climb(other)
        ranked = sorted(filter(self.rate, list(self.outcomes)), key=self.rate, reverse=True)
        found: list[Point] = []
        for point in (point for point in ranked if self.rate(point) >= FINAL_SHARE * self.rate(ranked[0])):
            if sum(one.recipe == point.recipe for one in found) < FINALISTS_A_RECIPE:
                found.append(point)
        return found[:FINALISTS]
