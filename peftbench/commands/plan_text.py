"""A plan, for people."""

from peftbench.core.flags import Json
from peftbench.core.options import Options
from peftbench.core.text import recipe_text, size_text


def rate_text(rate: float | None) -> str:
    """Three digits are more than an estimate has."""
    return "" if rate is None else f"{float(f'{rate:.3g}'):,.0f}" if rate >= 100 else f"{rate:.3g}"


def range_text(row: Json) -> str:
    ends = (rate_text(row[f"tokens_per_second_per_gpu_{end}"]) for end in ("low", "high"))
    return " to ".join(dict.fromkeys(ends)) or "unknown"


def batch_text(row: Json) -> str:
    return f"{row['largest_mbs'] or ''}" + " or more" * row["larger_may_fit"]


def table(rows: list[Json]) -> str:
    lines = [["GPUs", "strategy", "peak GiB", "fits", "largest --mbs", "link allows", "tokens/s/GPU"]]
    for row in rows:
        strategy = row["strategy"] + f" of {row['shard_size']}" * (row["strategy"] == "hybrid")
        memory = [f"{row['peak_bytes'] / 2**30:,.1f}", "yes" if row["fits"] else "no", batch_text(row)]
        speed = [rate_text(row["link_tokens_per_second_per_gpu"]), range_text(row)] if row["largest_mbs"] else ["", ""]
        lines.append([f"{row['gpus']:,}", strategy, *memory, *speed])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)).rstrip() for line in lines)


def describe(plan: Json) -> str:
    o, job, assumed, model = Options(**plan["config"]), plan["job"], plan["assumptions"], plan["model"]
    parts = [f"{name.removesuffix('_bytes')} {size_text(size)}" for name, size in job["by_component"].items() if size]
    compute, link = (rate_text(job[f"{kind}_tokens_per_second_per_gpu"]) for kind in ("compute", "link"))
    basis = "as given" if assumed["mfu"] is None else f"at an assumed {assumed['mfu']:.0%} of the datasheet rate"
    sent = f"each rank sends {size_text(job['bytes_per_step'])} a step, in {job['link_seconds_per_step']:.3g} s"
    speeds = (assumed[f"{kind}_bytes_per_second"] / 1e9 for kind in ("link", "network"))
    largest = f"the largest --mbs is {batch_text(job)}" if job["largest_mbs"] else "not even with one row"
    lacking = " and ".join(plan["not_traced"])
    rows = [
        ("model", f"{o.model} ({model['layers']} layers; traced at {' and '.join(map(str, plan['traced_layers']))})"),
        ("recipe", recipe_text(o)),
        ("NOT TRACED", lacking and f"{lacking}. The memory figures are those of the same job without that."),
        ("devices", f"{job['gpus']} x {assumed['gpu']} of {size_text(assumed['memory_bytes'])}, {job['strategy']}"),
        ("links", "{:g} GB/s inside a node of {n}, {:g} GB/s out of it".format(*speeds, n=assumed["gpus_per_node"])),
        ("step", f"{o.grad_acc_steps} x {o.mbs} row(s) of {o.seq_length} tokens a rank\n"),
        ("peak memory", f"{size_text(job['peak_bytes'])} allocated"),
        (" ", ", ".join(parts)),
        ("fits", f"{'yes' if job['fits'] else 'no'}; {largest}"),
        (
            "tokens/s/GPU",
            range_text(job) + ", from no overlap of link and compute to full overlap" * bool(link and compute),
        ),
        (" ", compute and f"compute allows {compute}, {basis}"),
        (" ", link and f"the link allows {link}: {sent}"),
        *(("warning", warning["message"]) for warning in plan["warnings"]),
    ]
    head = "\n".join(f"{label:<14}{text}" for label, text in rows if text)
    ending = plan["advice"] + (f" To measure it:\n{plan['command']}" if plan["command"] else "")
    return f"Estimates: nothing here is measured.\n\n{head}\n\n{table(plan['scaling'])}\n\n{ending}"
