"""A comparison as text, Markdown, CSV or JSON. Whatever came from a result stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from peftbench.core.flags import Json
from peftbench.core.output import json_text
from peftbench.core.text import size_text, those_that_apply

from .. import columns
from ..stored_run import JOB_DIFFERS, LOSS_NOT_FINITE
from . import cost_text, phrases, terminal
from .costs import COST_KEYS
from .phrases import printable

FORMATS = {"text": ".txt", "markdown": ".md", "csv": ".csv", "json": ".json"}
STATUS_TEXT = {"oom": "out of memory", "timeout": "timed out", "untimed": "no timed step"}
WORDS = ("recipe", "verdict")  # The columns that go to the left.


def status_text(status: str) -> str:
    return STATUS_TEXT.get(status, status.replace("_", " "))


def figure(row: Json, key: str, style: str) -> str:
    return "" if row[key] is None else f"{row[key]:{style}}"


def interval(row: Json, prefix: str, style: str) -> str:
    low = row[f"{prefix}ci95_low"]
    high = row[f"{prefix}ci95_high"]
    return "" if low is None else f"{low:{style}} to {high:{style}}"


def runs_cell(row: Json) -> str:
    if row["runs"] < row["runs_planned"]:
        return f"{row['runs']} of {row['runs_planned']}"
    return str(row["runs"])


def verdict_cell(row: Json, baselines: set[int]) -> str:
    codes = {warning["code"] for warning in row["warnings"]}
    parts = {
        str(row["verdict"]): row["verdict"],
        "baseline": not row["verdict"] and row["row"] in baselines,
        "simulated": row["simulated"],
        "loss not finite": LOSS_NOT_FINITE in codes,
        "job differs": JOB_DIFFERS in codes,
    }
    return ", ".join(those_that_apply(parts))


def memory_cell(row: Json) -> str:
    if row["peak_allocated_bytes"]:
        return size_text(row["peak_allocated_bytes"])
    if row["host_peak_bytes"]:
        return f"host {size_text(row['host_peak_bytes'])}"
    return ""


def compile_cell(row: Json) -> str:
    if not row["compile_seconds"]:
        return ""
    seconds = f"{row['compile_seconds']:.1f} s"
    return f"{seconds}, cached" if row["compile_cached"] else seconds


def scaling_cell(row: Json) -> str:
    efficiency = figure(row, "scaling_efficiency", ".0%")
    bounds = interval(row, "scaling_", ".0%")
    return f"{efficiency} ({bounds})" if bounds else efficiency


def recipe_cell(row: Json) -> str:
    """A comparison of release 1 has only the flags."""
    return printable(row["names"]["name"] if "names" in row else row["label"])


def cells(row: Json, baselines: set[int]) -> dict[str, str]:
    """A row's text under each heading. `baselines` has the numbers of the rows that others are held against."""
    rate = row["tokens_per_second_per_gpu"] or 0
    rate_style = ",.0f" if rate >= 100 else ".2f"
    names_baseline = len(baselines) > 1 and row["ratio"] is not None
    return {
        "#": str(row["row"]),
        "recipe": recipe_cell(row),
        "runs": runs_cell(row),
        "tokens/s/GPU": figure(row, "tokens_per_second_per_gpu", rate_style) or printable(status_text(row["status"])),
        "95% interval": interval(row, "", rate_style),
        "against": f"#{row['baseline_row']}" if names_baseline else "",
        "ratio": figure(row, "ratio", ".3f"),
        "its interval": interval(row, "ratio_", ".3f"),
        "verdict": verdict_cell(row, baselines),
        "MFU": figure(row, "mfu", ".1%"),
        "peak memory": memory_cell(row),
        "compile": compile_cell(row),
        "payback": f"{row['payback_steps']:,} steps" if row["payback_steps"] else "",
        "scaling": scaling_cell(row),
        **cost_text.cost_cells(row),
    }


def margin_cell(row: Json) -> str:
    """The wider side of the speed's interval, for a table that has no room for both ends."""
    if row["ci95_low"] is None:
        return ""
    rate = row["tokens_per_second_per_gpu"]
    margin = max(rate - row["ci95_low"], row["ci95_high"] - rate) / rate
    return f"±{margin:.1%}" if margin < 0.1 else f"±{margin:.0%}"


def by_title(comparison: Json) -> dict[str, list[Json]]:
    """Each model's rows. With one model there is no title."""
    groups: dict[str, list[Json]] = {}
    for row in comparison["rows"]:
        groups.setdefault(printable(row["names"]["title"]) if "names" in row else "", []).append(row)
    return groups


def has_plain_baselines(rows: list[Json]) -> bool:
    """Whether these rows need not say what they are held against: it is one row, and among them."""
    baselines = {row["baseline_row"] for row in rows} - {None}
    return len(baselines) <= 1 and baselines <= {row["row"] for row in rows}


def sections(comparison: Json, compact: bool = False) -> dict[str, list[dict[str, str]]]:
    """Under each title, its rows' cells by their headings. A column that says nothing is left out."""
    groups = by_title(comparison)
    baselines = {row["baseline_row"] for row in comparison["rows"]} - {None}
    lines = {row["row"]: cells(row, baselines) for row in comparison["rows"]}
    if compact:
        for row in comparison["rows"]:
            line = lines[row["row"]]
            line["95% interval"] = margin_cell(row)
            line["its interval"] = line["its interval"].replace(" to ", "-")
            line["payback"] = line["payback"].removesuffix(" steps")
    silent = {heading for heading in lines[1] if not any(line[heading] for line in lines.values())}
    silent |= cost_text.needless_headings(comparison)
    if all(line["runs"] == "1" for line in lines.values()):  # A note says so.
        silent.add("runs")
    if all(map(has_plain_baselines, groups.values())):
        silent.add("against")
    kept = [heading for heading in lines[1] if heading not in silent]
    return {
        title: [{heading: lines[row["row"]][heading] for heading in kept} for row in rows]
        for title, rows in groups.items()
    }


def grid(comparison: Json) -> list[list[str]]:
    """The headings, then the rows. A model's title is a row with no number."""
    table = []
    for title, lines in sections(comparison).items():
        if title:
            table.append([title if heading == "recipe" else "" for heading in lines[0]])
        table += [list(line.values()) for line in lines]
    return [list(lines[0]), *table]


def rows_text(numbers: Sequence[int]) -> str:
    """Such as `Rows 1-3, 7`."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    spans = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    noun = "Rows" if len(numbers) > 1 else "Row"
    return f"{noun} {', '.join(spans)}"


def heading(comparison: Json) -> str:
    text = f"All rows: {phrases.shared_text(comparison['shared_options'])}"
    if len({row["options"].get("method") == "lora" for row in comparison["rows"]}) > 1:
        text += ", LoRA unless named"
    devices = {row["device_name"] for row in comparison["rows"]} - {None}
    if len(devices) == 1:
        text += f", on {devices.pop()}"
    if price := cost_text.shared_price(comparison):
        text += f", at {price:g} a GPU-hour"
    return printable(text)


def own_warnings(comparison: Json) -> list[str]:
    lines = []
    for warning in comparison["warnings"]:
        subject = rows_text(warning["rows"]) if warning["rows"] else "Left out"
        lines.append(printable(f"{subject}: {warning['message']}"))
    return lines


def failure_text(failure: Json, planned: int) -> str:
    status = status_text(failure["status"])
    if failure["count"] < planned:
        status += f" ({failure['count']} of {planned} runs)"
    return printable(f"{status}. {failure['error'] or ''}")


def run_notes(comparison: Json) -> list[str]:
    """Rows with the same failure or kind of warning share a line, which has the first one's words."""
    kinds: dict[str, dict[int, str]] = {}
    for row in comparison["rows"]:
        for failure in row["failures"]:
            if failure["status"] != "not_run":
                text = failure_text(failure, row["runs_planned"])
                kinds.setdefault(text, {})[row["row"]] = text
        for warning in row["warnings"]:
            if warning["code"] != "simulated":  # The comparison has its own warning for that.
                kind = warning["message"] if warning["code"] == JOB_DIFFERS else warning["code"]
                kinds.setdefault(kind, {})[row["row"]] = printable(warning["message"])
    lines = []
    for texts in kinds.values():
        subject = rows_text(list(texts))
        if len(set(texts.values())) > 1:
            subject += ", as in the first"
        lines.append(f"{subject}: {texts[min(texts)]}")
    return lines


def gate_text(gate: Json) -> str:
    """Its verdict, with what it looked at, and what it left out."""
    memory_limit = gate.get("memory_limit")
    limits = {"" if memory_limit is None else " slower": gate["limit"], " more memory": memory_limit}
    at = " and ".join(f"{limit * 100:g}%{what}" for what, limit in limits.items() if limit is not None)
    text = f"Gate at {at}: {gate['status']}."
    if left_out := gate.get("baseline_rows_not_judged"):
        judged = gate["baseline_rows"] - len(left_out)
        share = f"only {judged}" if judged else "none"
        text += f" It judged {share} of the baseline's {gate['baseline_rows']} row(s)."
        text += f" Not judged: {rows_text(left_out).lower()}."
    return text


def notes(comparison: Json) -> list[str]:
    """The lines under the table."""
    lines = run_notes(comparison) + own_warnings(comparison)
    if gate := comparison["gate"]:
        lines += [*gate["messages"], gate_text(gate)]
    return lines


def word_columns(headings: Sequence[str]) -> list[int]:
    return [column for column, name in enumerate(headings) if name in WORDS]


def as_text(comparison: Json) -> str:
    table = terminal.table_lines(sections(comparison, compact=True), WORDS)
    under = [line for note in notes(comparison) for line in terminal.wrapped(note)]
    return "\n".join([*terminal.wrapped(heading(comparison)), "", *table, "", *under]).rstrip() + "\n"


def markdown_escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#@]|:(?=//))", r"\\\1", text)


def as_markdown(comparison: Json) -> str:
    table = [[markdown_escaped(cell) for cell in row] for row in grid(comparison)]
    for row in table:
        if not row[0]:
            row[1] = f"**{row[1]}**"
    lines = columns.markdown_lines(table, left=word_columns(table[0]))
    listed = [f"- {markdown_escaped(note)}" for note in notes(comparison)]
    return "\n".join([markdown_escaped(heading(comparison)), "", *lines, "", *listed]).rstrip() + "\n"


def csv_cell(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, (str, list)):
        return value
    text = printable(value if isinstance(value, str) else ",".join(value))
    text = re.sub(r"(?<=[;,])\s*(?=[=+@]|-[^-])", "'", text)  # Some split cells at semicolons.
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def csv_record(row: Json, comparison: Json) -> Json:
    codes = [warning["code"] for warning in row["warnings"]]
    codes += [warning["code"] for warning in comparison["warnings"] if row["row"] in warning["rows"]]
    plain = {key: value for key, value in row.items() if not isinstance(value, (dict, list))}
    return {
        "row": row["row"],
        **row["options"],
        **{key: value for key, value in plain.items() if key not in COST_KEYS},
        "failures": " ".join(failure_text(failure, row["runs_planned"]) for failure in row["failures"]),
        "warnings": list(dict.fromkeys(codes)),
        **{key: row.get(key) for key in COST_KEYS},  # Last, so that the columns of release 1 keep their places.
    }


def as_csv(comparison: Json) -> str:
    records = [csv_record(row, comparison) for row in comparison["rows"]]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(csv_cell, records[0]))
    for record in records:
        writer.writerow(map(csv_cell, record.values()))
    return text.getvalue()


def render(comparison: Json, style: str) -> str:
    writers: dict[str, Callable[[Json], str]] = {
        "text": as_text,
        "markdown": as_markdown,
        "csv": as_csv,
        "json": json_text,
    }
    return writers[style](comparison)
