"""Names each row by what tells it from the others."""

from collections import Counter
from collections.abc import Sequence

from peftbench.core.flags import Json, as_flags

from .. import stored
from .rows import MODEL, RECIPE, Row, key_of

ALWAYS_NAMED = ("model", "jit_backend", "method", "mbs", "seq_length", "devices")  # If they differ; even the default.
UNNAMED = "(no other flags)"  # Than those of all rows.


def differing(records: Sequence[Json]) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record)
    return [name for name in names if len({key_of(record.get(name)) for record in records}) > 1]


def is_implied(name: str, options: Json) -> bool:
    follows = {"adapter_dtype": options["dtype"], "thunder_executors": ["sdpa", "torchcompile"]}
    if name in ALWAYS_NAMED:
        return False
    return options.get(name) in (None, follows.get(name), stored.default_options().get(name))


def flags_text(options: Json, names: Sequence[str]) -> str:
    return " ".join(as_flags({name: options[name] for name in names if not is_implied(name, options)}))


def surroundings(row: Row) -> Json:
    threads, parameters = row.first.machine.get("cpu_threads"), row.first.parameters
    return {
        "source": row.source.removesuffix(" (baseline)"),
        "device": row.first.machine.get("device_name"),
        "threads": threads and f"{threads} thread(s)",
        **{name: f"{name} {version}" for name, version in row.first.software.items()},
        "parameters": parameters and parameters[0] and f"{parameters[0]:,} parameters",
    }


def label_rows(rows: list[Row]) -> list[tuple[str, str]]:
    """For each row, the part of its name that is about the model, and the rest."""
    names = differing([row.options for row in rows])
    models = [flags_text(row.options, [name for name in names if name in MODEL]) for row in rows]

    def rest(row: Row, spelled_out: bool) -> str:
        hidden = (*MODEL, *(RECIPE if row.options["fast"] and not spelled_out else ()))
        return flags_text(row.options, [name for name in names if name not in hidden])

    rests = [rest(row, False) for row in rows]
    expansions = Counter(job for job, _ in {(row.job, row.values(RECIPE)) for row in rows if row.good})
    rests = [rest(row, True) if expansions[row.job] > 1 else text for row, text in zip(rows, rests, strict=True)]
    around, marks = [surroundings(row) for row in rows], [list[str]() for _ in rows]
    for name in dict.fromkeys(name for one in around for name in one):  # Each is named only if it tells rows apart.
        values: dict[str, set[str]] = {}
        for model, text, found, one in zip(models, rests, marks, around, strict=True):
            values.setdefault("" if name == "device" else key_of(model, text, found), set()).add(one.get(name) or "")
        if any(len(seen - {""}) > 1 for seen in values.values()):
            for found, one in zip(marks, around, strict=True):
                found += filter(None, [one.get(name)])
    return [
        (model, f"{text} [{', '.join(found)}]".strip() if found else text)
        for model, text, found in zip(models, rests, marks, strict=True)
    ]
