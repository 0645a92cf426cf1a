"""Summary."""

from __future__ import annotations

from typing import Any

from .options import Json, Options
from .stats import STEPS_FOR_INTERVAL


def size_text(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 / 10 else f"{count / 2**20:.2f} MiB"


def wiring_text(link: Json) -> str:
    parts = [link["interconnect"], {True: "peer access", False: "no peer access", None: None}[link["peer_access"]]]
    parts += [f"{link['nodes']} nodes"] * (link["nodes"] > 1)
    for kind, one in link["collectives"].items():
        parts.append(f"{kind.replace('_', '-')} {one['bus_bytes_per_second'] / 1e9:.3g} GB/s")
    return ", ".join(filter(None, parts))


def check_text(check: Json) -> str:
    kinds = [kind for kind in ("loss", "gradient", "output") if check[f"{kind}_error"] is not None]
    text = ", ".join(f"{k} error {check[f'{k}_error']:.1e} (bound {check[f'{k}_bound']:.1e})" for k in kinds)
    cost = (
        "NF4 itself moves the loss by {loss_error:.2%} (bound {loss_bound:.0%}), the median {0} by {median_error:.0%}"
    )
    return text + (f"; {cost.format(kinds[-1], **check['nf4'])}" if check.get("nf4") else "")


def recipe_text(o: Options) -> str:
    work = [{"lora": "LoRA", "qlora": "QLoRA (NF4)"}.get(o.method, "full fine-tune"), o.dtype, o.jit_backend]
    work[0] += f" rank {o.lora_rank}" * (o.method != "full")
    work += ["forward only"] * o.forward_only + ["checkpointing"] * o.gradient_checkpointing
    work += ["chunked loss"] * (o.loss == "chunked") + [f"kernels {o.kernels}"] * (o.kernels != "stock")
    work += ["CUDA graph"] * o.cuda_graphs + ["activation offload"] * o.activation_offload
    work += ["frozen matmuls in FP8"] * o.fp8
    return ", ".join(work)


def fp8_text(result: Json) -> str:
    text = f"{result['model']['parameters_fp8'] / result['model']['parameters_base']:.0%} of the base weights; "
    if not result["check"]:
        return text + "add --check for the error against bfloat16"
    return text + (
        "over {layers} layers against stock bfloat16, the loss is {loss_error:.2%} off, the median tensor "
        "{median_tensor_error:.1%} and the worst {worst_tensor_error:.1%}"
    ).format(**result["check"]["fp8"])


def link_rows(link: Json) -> list[tuple[str, str]]:
    spread, slowest = link["spread"], min(link["ranks"], key=lambda rank: rank["matmul_flops_per_second"])["rank"]
    sent = f"each rank sends {size_text(link['bytes_per_step'])} a step, in {link['seconds_per_step'] * 1e3:,.1f} ms"
    spreads = f"time {spread['seconds']:.1%}, tokens {spread['tokens']:.1%}, matmul rate"
    return [
        ("links", wiring_text(link)),
        (" ", f"{sent}: {link['share_of_step']:.0%} of the step, some of it behind compute"),
        ("rank spread", f"{spreads} {spread['matmul_flops_per_second']:.1%} (lowest on rank {slowest})"),
    ]


def profile_rows(profile: Json) -> list[tuple[str, Any]]:
    rows: list[tuple[str, Any]] = [("profile", f"{profile['steps']} more steps, in {profile['folder']}")]
    if "step_seconds" not in profile:
        return rows
    step, hidden = profile["step_seconds"], profile["communication_hidden_seconds"]

    def shares(parts: Json) -> str:
        names = (key.removesuffix("_seconds").replace("_", " ") for key in parts)
        return ", ".join(f"{name} {seconds / step:.1%}" for name, seconds in zip(names, parts.values(), strict=True))

    return [
        *rows,
        (" ", f"{step * 1e3:,.1f} ms each, against {profile['unprofiled_step_seconds'] * 1e3:,.1f} ms unprofiled"),
        ("  by phase", shares(profile["phases"]) if profile["phases"] else "unknown: a CUDA graph is one launch"),
        ("  by work", shares(profile["device"])),
        (" ", hidden and f"communication hidden behind that work: {hidden / step:.1%}"),
        *(("  hint", hint["message"]) for hint in profile["hints"]),
    ]


def model_rows(model: Json) -> list[tuple[str, Any]]:
    def shares(key: str) -> str:
        return ", ".join(f"{name} ({n / model['parameters_base']:.0%})" for name, n in model.get(key, {}).items())

    counts = f"{model['parameters_base']:,} base, {model['parameters_trainable']:,} trainable"
    counts += f", {model['parameters_quantised']:,} in NF4" if model.get("parameters_quantised") else ""
    return [
        ("LoRA on", ", ".join(f"{count} x {name}" for name, count in model.get("adapted_layers", {}).items())),
        ("not on", shares("unadapted_parameters")),
        ("idle towers", shares("idle_parameters")),
        ("parameters", counts + "\n"),
    ]


DATA_TEXT = "{rows:,} rows of column {column}, {rows_truncated:,} truncated, {rows_skipped:,} skipped"


def summary(result: Json) -> str:
    o, model, speed, memory = Options(**result["config"]), result["model"], result["throughput"], result["memory"]
    timed, compiled = [step for step in result["steps"] if not step["warmup"]], result["compile"]
    weights = "loaded weights" if o.load_weights else "random weights"
    interval = f"no interval from fewer than {STEPS_FOR_INTERVAL} timed steps"
    if speed["ci95_low"] is not None:
        interval = f"95% interval {speed['ci95_low']:,.0f} to {speed['ci95_high']:,.0f}"
    peak = f"host {size_text(memory['host_peak_bytes'])}"
    if memory["peak_allocated_bytes"] is not None:
        allocated, reserved = size_text(memory["peak_allocated_bytes"]), size_text(memory["peak_reserved_bytes"])
        peak = f"{allocated} allocated, {reserved} reserved; {peak}"
    parts = {key.removesuffix("_bytes"): size for key, size in memory["by_component"].items() if size is not None}
    compilation = f"{compiled['seconds']:.1f} s, by Triton" if compiled["seconds"] and o.device == "cuda" else "none"
    if warmup := result["timing"].get("length_warmup_seconds"):
        compilation = f"{warmup:.1f} s for a first pass at each length, which a real job also pays"
    if o.jit_backend != "eager":
        hits = compiled["cache_hits"]
        compilation = f"{compiled['seconds']:.1f} s" + (f" with {hits} cache hit(s)" if hits else "")
        compilation += f" (first {result['check']['compile_seconds']:.1f} s, in the check)" if result["check"] else ""
        compilation += f", {compiled['graphs']} graph(s), run by {', '.join(compiled['executors'])}"
    data, link, simulated = result["data"], result["link"], result.get("simulation")
    layout = [f"{o.devices} x {result['environment']['device_name']}", *[o.strategy] * (o.strategy != "auto")]
    layout += [f"one SIMULATED rank of {o.simulate_world_size}"] * bool(simulated)
    layout += [f"shards of {o.shard_size}"] * bool(o.shard_size) + ["no resharding"] * o.no_reshard_after_forward
    layout += ["CPU offload"] * o.cpu_offload
    interval += "; communication is left out" * bool(simulated)
    loss = f"{result['steps'][0]['loss']:.4f} at the first step, {timed[-1]['loss']:.4f} at the last"
    filled = sum(step["tokens"] for step in timed) / sum(step["slots"] for step in timed)
    timing, offloaded, saved = result["timing"], memory.get("offloaded_bytes"), result.get("saved")
    waited = timing.get("data_wait_seconds")
    rows = [
        ("model", f"{o.model} ({model['layers']} layers, {model['config_source']} config, {weights})"),
        ("recipe", recipe_text(o)),
        ("devices", ", ".join(layout)),
        ("step", f"{o.grad_acc_steps} x {o.mbs} row(s) of {'up to ' * o.var_seq_length}{o.seq_length} tokens a rank"),
        (" ", o.packing and f"packed: {filled:.1%} of the slots are tokens"),
        ("data", DATA_TEXT.format(**data) if data else "random tokens"),
        *model_rows(model),
        ("tokens/s/GPU", f"{speed['tokens_per_second_per_gpu']:,.0f} ({interval})"),
        ("tokens/s", o.devices > 1 and f"{speed['tokens_per_second_total']:,.0f} on all ranks together"),
        (
            "step time",
            f"median {speed['step_median_seconds'] * 1e3:,.1f} ms, p90 {speed['step_p90_seconds'] * 1e3:,.1f} ms",
        ),
        (" ", waited and f"{waited / len(timed) * 1e3:.2f} ms a step on the host, waiting for batches"),
        ("MFU", f"unknown: {speed['mfu_reason']}" if speed["mfu"] is None else f"{speed['mfu']:.1%}"),
        ("peak memory", peak),
        (" ", ", ".join(f"{name} {size_text(size)}" for name, size in parts.items())),
        (" ", offloaded and f"{size_text(offloaded)} of activations a micro-batch go to the host"),
        *(link_rows(link) if link else ()),
        *(("kernels", text) for text in model.get("kernel_changes", []) if o.kernels == "fused"),
        ("compile", compilation),
        *(("fell back", text) for text in compiled["fallbacks"]),
        ("steps", f"{len(timed)} timed, {o.skip_iters} warm-up, after {timing['setup_seconds']:.1f} s of set-up"),
        ("resumed", result.get("resumed_from")),
        ("saved", saved and f"{saved[-1]} ({len(saved)} in all, in {timing['save_seconds']:.1f} s outside the timing)"),
        ("loss", "means nothing in a simulation" if simulated else loss),
        ("check", result["check"] and f"passed: {check_text(result['check'])}"),
        ("FP8", o.fp8 and fp8_text(result)),
        *(profile_rows(result["profile"]) if result.get("profile") else ()),
        ("status", result["error"]),
        *(("warning", warning["message"]) for warning in result["warnings"]),
    ]
    return "\n".join(f"{label:<14}{text}" for label, text in rows if text)
