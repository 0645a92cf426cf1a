"""Short names for people: a title for each model, and for each row its recipe and what else tells it apart.

A flag stands in one place. If all rows agree on it, that is the heading. If the rows of each model agree, it is the
model's title. Otherwise it is the name of every row, so that a name means the same under every title.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from .labels import differing, flags_text, marks_of
from .phrases import phrases_of, printable
from .rows import MODEL, RECIPE, Row

# The flags of a recipe, in the order of its name. The others, such as --mbs, follow it and leave its colour alone.
RECIPE_FLAGS = (
    "method", "jit_backend", "compile_scope", "thunder_executors", "kernels", "sdpa_backend", "no_hopper_matmuls",
    "fp8", "loss", "cuda_graphs", "gradient_checkpointing", "checkpoint_blocks", "keep_attention",
    "keep_attention_blocks", "activation_offload",
)  # fmt: skip

Thing = TypeVar("Thing")


class Names(NamedTuple):
    title: str  # Of its model's rows. Empty if there is one model, or if each has one row; `name` then has it.
    recipe: str
    name: str  # No two rows under a title have the same.


def grouped(items: Iterable[Thing], key: Callable[[Thing], Any]) -> dict[Any, list[Thing]]:
    groups: dict[Any, list[Thing]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def short_models(models: Iterable[str]) -> dict[str, str]:
    """Without the owner or the folders, unless another model would then look the same."""
    ends = {model: model.rstrip("/").removesuffix("/config.json").rpartition("/")[2] for model in models}
    counts = Counter(ends.values())
    return {model: end if end and counts[end] == 1 else model for model, end in ends.items()}


def recipe_name(row: Row, varying: Sequence[str]) -> str:
    """LoRA goes without saying, and so does eager beside another method or other kernels."""
    options = row.options
    is_unresolved = options["fast"] and not row.good  # It may have ended before --fast chose.
    unsaid = set(RECIPE) if is_unresolved else set()
    if options["method"] == "lora" or "method" not in varying:
        unsaid.add("method")
    if options["jit_backend"] == "eager" and ("method" not in unsaid or options["kernels"] != "stock"):
        unsaid.add("jit_backend")
    names = [name for name in RECIPE_FLAGS if name in (*RECIPE, *varying) and name not in unsaid]
    fast = ["--fast"] if is_unresolved else []
    return " + ".join(fast + phrases_of(options, names))


def title_of(row: Row, model: str, names: Sequence[str]) -> str:
    said = [name for name in names if (name, row.options.get(name)) != ("method", "lora")]
    details = phrases_of(row.options, said)
    return f"{model} ({', '.join(details)})" if details else model


def spelled_out(row: Row, alike: list[Row]) -> list[str]:
    """The flags in which it differs from rows of the same name, as --fast does from the flags that it chose."""
    names = differing([other.options for other in alike])
    return list(filter(None, (flags_text(row.options, [name]) for name in names)))


def told_apart(rows: list[Row], labels: list[tuple[str, str]]) -> list[str]:
    """The names in `labels`, beside their titles, with what it takes to make each unlike the others."""
    label_of = dict(zip(rows, labels, strict=True))
    alike = grouped(rows, label_of.__getitem__)
    flags = [spelled_out(row, alike[label_of[row]]) for row in rows]
    with_flags = [(title, f"{name} {own}") for (title, name), own in zip(labels, flags, strict=True)]
    marked = []
    for (title, name), own, marks in zip(labels, flags, marks_of(rows, with_flags), strict=True):
        if own or marks:
            name = f"{name} [{', '.join(own + marks)}]"
        marked.append((printable(title), printable(name)))
    counts = Counter(marked)
    return [
        name if counts[title, name] == 1 else f"{name} #{row.number}"
        for row, (title, name) in zip(rows, marked, strict=True)
    ]


def name_rows(rows: list[Row]) -> list[Names]:
    groups = grouped(rows, lambda row: row.values(MODEL)).values()
    within_a_model = {name for group in groups for name in differing([row.options for row in group])}
    varying = [name for name in differing([row.options for row in rows]) if name not in ("model", "fast")]
    in_names = [name for name in varying if name in within_a_model]
    in_titles = [name for name in varying if name not in within_a_model and name not in RECIPE]
    settings = [name for name in in_names if name not in RECIPE_FLAGS]
    models = short_models(str(row.options["model"]) for row in rows)
    recipes = [printable(recipe_name(row, in_names)) for row in rows]
    labels = []
    for row, recipe in zip(rows, recipes, strict=True):
        title = printable(title_of(row, models[str(row.options["model"])], in_titles)) if len(groups) > 1 else ""
        name = ", ".join([recipe, *phrases_of(row.options, settings)])
        if title and len(groups) == len(rows):
            title, name = "", f"{title}: {name}"
        labels.append((title, name))
    names = told_apart(rows, labels)
    return [Names(title, recipe, name) for (title, _), recipe, name in zip(labels, recipes, names, strict=True)]
