"""What a chart draws: the comparison's rows, each with its runs and a short name."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from peftbench.core.flags import Json

from ..compare import labels, tables
from ..compare.rows import Row

RATE = "tokens_per_second_per_gpu"


@dataclass(frozen=True)
class Item:
    row: Row
    figures: Json  # Its entry in the comparison.
    model: str
    recipe: str

    def name(self, with_model: bool = True, length: int = 56) -> str:
        model = ""
        if with_model:
            model = re.sub(r"^--model (\S*/(?=\S))?", "", self.model)  # Its owner would crowd out its name.
        label = f"{model} {self.recipe}".strip() or labels.UNNAMED
        name = f"#{self.row.number}  {shortened(label, length + min(len(model), 40))}"
        return f"{name} (simulated)" if self.figures["simulated"] else name


def items_of(rows: list[Row], comparison: Json) -> list[Item]:
    names = labels.label_rows(rows)
    return [Item(row, entry, *name) for row, entry, name in zip(rows, comparison["rows"], names, strict=True)]


def shortened(text: str, length: int) -> str:
    """Printable, and without its middle if it is too long."""
    text = tables.printable(text)
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]}…{text[1 - half :]}"


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_model(items: list[Item]) -> dict[str, list[Item]]:
    """Models' tokens are not alike, so each gets a panel; unless each has only one row."""
    groups = grouped(items, lambda item: item.model)
    return {"": items} if len(groups) == len(items) else groups
