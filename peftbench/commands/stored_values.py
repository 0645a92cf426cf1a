"""Numbers and small sections of a stored result, each of a checked type. A bad one raises `stored_run.DAMAGE`."""

import math
from typing import Any, NamedTuple

from peftbench.core.flags import Json


class Epoch(NamedTuple):
    """One pass over the data set, at the run's speed."""

    rows: float
    tokens: float
    estimated: bool
    hours: float
    timed_length_ratio: float


class Energy(NamedTuple):
    """Of all cards together."""

    joules_per_token: float
    mean_watts: float


class ConfigFile(NamedTuple):
    path: str
    tool: str
    differing_keys: tuple[str, ...]


def number(source: Json, key: str, positive: bool = False) -> float:
    value = source[key]
    if type(value) not in (int, float) or not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"its {key} is {value!r}")
    return value


def maybe(source: Json, key: str, positive: bool = False) -> float | None:
    return None if source.get(key) is None else number(source, key, positive)


def numbers(source: Json) -> dict[str, float]:
    return {key: number(source, key) for key, value in source.items() if value is not None}


def epoch_of(section: Json) -> Epoch | None:
    if section.get("hours") is None:
        return None
    return Epoch(
        rows=number(section, "rows", positive=True),
        tokens=number(section, "tokens", positive=True),
        estimated=bool(section["estimated"]),
        hours=number(section, "hours", positive=True),
        timed_length_ratio=maybe(section, "timed_length_ratio", positive=True) or 1,
    )


def energy_of(section: Json) -> Energy | None:
    if section.get("mean_watts") is None:
        return None
    return Energy(number(section, "joules_per_token", positive=True), number(section, "mean_watts", positive=True))


def costs_of(result: Json) -> dict[str, Any]:
    """The fields of `Run` about time, money and energy. A result of release 1 has none of them."""
    given = {name: maybe(result["config"], name, positive=True) for name in ("price", "epochs", "peak_tflops")}
    return {"epoch": epoch_of(result.get("epoch") or {}), "energy": energy_of(result.get("energy") or {}), **given}


def config_file_of(result: Json) -> ConfigFile | None:
    account = result.get("config_file")
    if not account:
        return None
    keys = [str(key) for difference in account["not_reproduced"] for key in difference["keys"]]
    return ConfigFile(str(account["path"]), str(account["tool"]), tuple(dict.fromkeys(keys)))
