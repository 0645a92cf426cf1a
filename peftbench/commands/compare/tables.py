"""A comparison as text, Markdown, CSV or JSON. Whatever came from a result stays text in each."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from peftbench.core.flags import Json
from peftbench.core.output import strict
from peftbench.core.text import size_text

FORMATS = {"text": ".txt", "markdown": ".md", "csv": ".csv", "json": ".json"}
STATUS_TEXT = {"oom": "out of memory", "timeout": "timed out", "untimed": "no timed step"}
WORDS = ("options", "verdict")  # The columns that go to the left.


def printable(text: str) -> str:
    """With no line break, and nothing that a terminal would obey."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in " ".join(text.split()))


def status_text(status: str) -> str:
    return STATUS_TEXT.get(status, status.replace("_", " "))


def interval(row: Json, prefix: str, style: str) -> str:
    low, high = row[f"{prefix}ci95_low"], row[f"{prefix}ci95_high"]
    return "" if low is None else f"{low:{style}} to {high:{style}}"


def cells(row: Json, baselines: set[int]) -> dict[str, str]:
    def shown(key: str, style: str) -> str:
        return "" if row[key] is None else f"{row[key]:{style}}"

    rate, verdict = row["tokens_per_second_per_gpu"], row["verdict"] or "baseline" * (row["row"] in baselines)
    style, allocated, host = (
        ",.0f" if (rate or 0) >= 100 else ".2f",
        row["peak_allocated_bytes"],
        row["host_peak_bytes"],
    )
    scaling = interval(row, "scaling_", ".0%")
    return {
        "#": str(row["row"]),
        "options": printable(row["label"]),
        "runs": str(row["runs"]) + f" of {row['runs_planned']}" * (row["runs"] < row["runs_planned"]),
        "tokens/s/GPU": shown("tokens_per_second_per_gpu", style) or printable(status_text(row["status"])),
        "95% interval": interval(row, "", style),
        "against": f"#{row['baseline_row']}" * (len(baselines) > 1 and row["ratio"] is not None),
        "ratio": shown("ratio", ".3f"),
        "its interval": interval(row, "ratio_", ".3f"),
        "verdict": ", ".join(filter(None, [verdict, "simulated" * row["simulated"]])),
        "MFU": shown("mfu", ".1%"),
        "peak memory": size_text(allocated) if allocated else f"host {size_text(host)}" if host else "",
        "compile": f"{row['compile_seconds']:.1f} s{', cached' * row['compile_cached']}"
        if row["compile_seconds"]
        else "",
        "payback": f"{row['payback_steps']:,} steps" if row["payback_steps"] else "",
        "scaling": shown("scaling_efficiency", ".0%") + f" ({scaling})" * bool(scaling),
        "cost/M tokens": shown("cost_per_million_tokens", "#.3g"),
    }


def grid(comparison: Json) -> list[list[str]]:
    """The headings, then the rows. A column with nothing in it is left out."""
    baselines = {row["baseline_row"] for row in comparison["rows"]} - {None}
    rows = [cells(row, baselines) for row in comparison["rows"]]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [headings, *([row[heading] for heading in headings] for row in rows)]


def rows_text(numbers: Sequence[int]) -> str:
    """Such as `Rows 1-3, 7`."""
    starts, ends = ([n for n in numbers if n + step not in numbers] for step in (-1, 1))
    spans = (str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
    return f"Row{'s' * (len(numbers) > 1)} {', '.join(spans)}"


def heading(comparison: Json) -> str:
    devices = {row["device_name"] for row in comparison["rows"]} - {None}
    return printable(f"All rows: {comparison['shared_flags']}" + (f", on {devices.pop()}" if len(devices) == 1 else ""))


def own_warnings(comparison: Json) -> list[str]:
    return [
        printable(f"{rows_text(one['rows']) if one['rows'] else 'Left out'}: {one['message']}")
        for one in comparison["warnings"]
    ]


def failure_text(failure: Json, planned: int) -> str:
    share = f" ({failure['count']} of {planned} runs)" * (failure["count"] < planned)
    return printable(f"{status_text(failure['status'])}{share}. {failure['error'] or ''}")


def notes(comparison: Json) -> list[str]:
    """Rows with the same failure or kind of warning share a line, which has the first one's words."""
    kinds: dict[str, dict[int, str]] = {}
    for row in comparison["rows"]:
        failures = [failure_text(one, row["runs_planned"]) for one in row["failures"] if one["status"] != "not_run"]
        warnings = [(one["code"], one["message"]) for one in row["warnings"] if one["code"] != "simulated"]
        for kind, text in [*zip(failures, failures, strict=True), *warnings]:
            kinds.setdefault(kind, {})[row["row"]] = printable(text)
    found = [
        rows_text(list(texts)) + ", as in the first" * (len(set(texts.values())) > 1) + f": {texts[min(texts)]}"
        for texts in kinds.values()
    ]
    found += own_warnings(comparison)
    if gate := comparison["gate"]:
        found += [*gate["messages"], f"Gate at {gate['limit'] * 100:g}%: {gate['status']}."]
    return found


def as_text(comparison: Json) -> str:
    rows = grid(comparison)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    styles = [f"{'<' if name in WORDS else '>'}{width}" for name, width in zip(rows[0], widths, strict=True)]
    lines = ["  ".join(map(format, row, styles)).rstrip() for row in rows]
    return "\n".join([heading(comparison), "", *lines, "", *notes(comparison)]).rstrip() + "\n"


def as_markdown(comparison: Json) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#@]|:(?=//))", r"\\\1", text)

    headings, *rows = [list(map(plain, row)) for row in grid(comparison)]
    rule = ["---" if name in WORDS else "--:" for name in headings]
    lines = [f"| {' | '.join(row)} |" for row in (headings, rule, *rows)]
    listed = [f"- {plain(note)}" for note in notes(comparison)]
    return "\n".join([plain(heading(comparison)), "", *lines, "", *listed]).rstrip() + "\n"


def csv_cell(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, (str, list)):
        return value
    text = printable(value if isinstance(value, str) else ",".join(value))
    text = re.sub(r"(?<=[;,])\s*(?=[=+@]|-[^-])", "'", text)  # Some split cells at semicolons.
    return "'" * text.startswith(("=", "+", "-", "@")) + text


def as_csv(comparison: Json) -> str:
    records = []
    for row in comparison["rows"]:
        codes = [one["code"] for one in comparison["warnings"] if row["row"] in one["rows"]]
        record = {"row": row["row"], **row["options"]}
        record |= {key: value for key, value in row.items() if not isinstance(value, (dict, list))}
        record["failures"] = " ".join(failure_text(one, row["runs_planned"]) for one in row["failures"])
        records.append(record | {"warnings": list(dict.fromkeys([one["code"] for one in row["warnings"]] + codes))})
    lines = [list(records[0]), *(record.values() for record in records)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(csv_cell, line) for line in lines)
    return text.getvalue()


def render(comparison: Json, style: str) -> str:
    if style == "json":
        return json.dumps(strict(comparison), indent=1) + "\n"
    return {"text": as_text, "markdown": as_markdown, "csv": as_csv}[style](comparison)
