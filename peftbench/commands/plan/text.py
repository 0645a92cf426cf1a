"""A plan, for people."""

from peftbench.core.flags import Json
from peftbench.core.options import Options
from peftbench.core.summary import config_file_rows, model_rows
from peftbench.core.text import Rows, labelled, recipe_text, size_text, those_that_apply

from ..columns import text_lines
from .choose.text import describe_choices

HEADINGS = ("GPUs", "strategy", "peak GiB", "fits", "largest --mbs", "link allows", "tokens/s/GPU")


def describe(plan: Json) -> str:
    ending = plan["advice"]
    if plan["command"]:
        ending += f" To measure it:\n{plan['command']}"
    has_choices = bool(plan.get("workload"))
    unshown = [] if has_choices else plan.get("choice_warnings", [])
    warnings = [("warning", warning["message"]) for warning in plan["warnings"] + unshown]
    details = [
        labelled(job_rows(plan)),
        labelled([*memory_rows(plan["job"]), *speed_rows(plan["job"], plan["assumptions"]["mfu"]), *warnings]),
        table(plan["scaling"]),
    ]
    if not has_choices:
        opening = (
            "Estimates: nothing here is measured. With --dataset or --tokens, it also chooses flags and gives hours."
        )
        return "\n\n".join([opening, *details, ending])
    has_own_run = any(choice["basis"] == "measured" for choice in plan["choices"])
    opening = f"Estimates: nothing here is measured{' but your own run' if has_own_run else ''}."
    return "\n\n".join([opening, *describe_choices(plan), "The job as given, with no flags chosen:", *details])


def job_rows(plan: Json) -> Rows:
    options = Options(**plan["config"])
    depths = " and ".join(map(str, plan["traced_layers"]))
    yield from config_file_rows(plan.get("config_file"))
    yield "model", f"{options.model} ({plan['model']['layers']} layers; traced at {depths})"
    yield "recipe", recipe_text(options)
    if plan["not_traced"]:
        lacking = " and ".join(plan["not_traced"])
        yield "NOT TRACED", f"{lacking}. The memory figures are those of the same job without that."
    for label, text in model_rows(plan["model"]):
        yield label, text.rstrip()
    job = plan["job"]
    assumed = plan["assumptions"]
    yield "devices", f"{job['gpus']} x {assumed['gpu']} of {size_text(assumed['memory_bytes'])}, {job['strategy']}"
    inside = f"{assumed['link_bytes_per_second'] / 1e9:g} GB/s inside a node of {assumed['gpus_per_node']}"
    yield "links", f"{inside}, {assumed['network_bytes_per_second'] / 1e9:g} GB/s out of it"
    yield "step", f"{options.grad_acc_steps} x {options.mbs} row(s) of {options.seq_length} tokens a rank"


def memory_rows(row: Json) -> Rows:
    yield "peak memory", f"{size_text(row['peak_bytes'])} allocated"
    sizes = {key.removesuffix("_bytes"): size for key, size in row["by_component"].items() if size}
    yield "", ", ".join(f"{component} {size_text(size)}" for component, size in sizes.items())
    yield from kept_rows(row)
    largest = f"the largest --mbs is {batch_text(row)}" if row["largest_mbs"] else "not even with one row"
    margin = ""
    if not row["fits"] and "margin_bytes" in row:
        margin = f", it is {size_text(-row['margin_bytes'])} short, with the margins for the allocator and CUDA"
    yield "fits", f"{fits_text(row)}{margin}; {largest}"


def fills_spare_memory(row: Json) -> bool:
    """A plan of an earlier release has no lean peak."""
    return row.get("lean_peak_bytes", row["peak_bytes"]) < row["peak_bytes"]


def kept_rows(row: Json) -> Rows:
    if fills_spare_memory(row):
        some_blocks = f" in {count} block(s)" if (count := row.get("keep_attention_blocks")) else ""
        kept = {
            f"attention's output{some_blocks}": row["keep_attention"],
            f"{row['keep_gathered']} gathered block(s)": row["keep_gathered"],
        }
        yield "", f"that keeps {' and '.join(those_that_apply(kept))} in spare memory"
        lean = size_text(row["lean_peak_bytes"])
        yield "", f"the lean job takes {lean}, and decides the fit and the largest --mbs"


def speed_rows(row: Json, mfu: float | None) -> Rows:
    compute_rate = rate_text(row["compute_tokens_per_second_per_gpu"])
    link_rate = rate_text(row["link_tokens_per_second_per_gpu"])
    speed = range_text(row)
    if compute_rate and link_rate and row["tokens_per_second_per_gpu_low"] != row["tokens_per_second_per_gpu_high"]:
        speed += ", from no overlap of link and compute to full overlap"
    yield "tokens/s/GPU", speed
    if compute_rate:
        basis = "as given" if mfu is None else f"at an assumed {mfu:.0%} of the datasheet rate"
        yield "", f"compute allows {compute_rate}, {basis}"
    if link_rate:
        sent = f"each rank sends {size_text(row['bytes_per_step'])} a step, in {row['link_seconds_per_step']:.3g} s"
        yield "", f"the link allows {link_rate}: {sent}"


def table(rows: list[Json]) -> str:
    lines = list(text_lines([HEADINGS, *map(cells, rows)]))
    if any(map(fills_spare_memory, rows)):
        lines.append("The peaks include what is kept in spare memory. Whether a row fits does not depend on that.")
    return "\n".join(lines)


def cells(row: Json) -> list[str]:
    strategy = row["strategy"]
    if strategy == "hybrid":
        strategy += f" of {row['shard_size']}"
    memory = [f"{row['peak_bytes'] / 2**30:,.1f}", fits_text(row), batch_text(row)]
    speed = [rate_text(row["link_tokens_per_second_per_gpu"]), range_text(row)] if row["largest_mbs"] else ["", ""]
    return [f"{row['gpus']:,}", strategy, *memory, *speed]


def rate_text(rate: float | None) -> str:
    """Three digits are more than an estimate has."""
    if rate is None:
        return ""
    digits = f"{rate:.3g}"
    return f"{float(digits):,.0f}" if rate >= 100 else digits


def range_text(row: Json) -> str:
    low = rate_text(row["tokens_per_second_per_gpu_low"])
    high = rate_text(row["tokens_per_second_per_gpu_high"])
    if low != high:
        return f"{low} to {high}"
    return low or "unknown"


def fits_text(row: Json) -> str:
    return "yes" if row["fits"] else "no"


def batch_text(row: Json) -> str:
    if row["larger_may_fit"]:
        return f"{row['largest_mbs']} or more"
    return str(row["largest_mbs"] or "")
