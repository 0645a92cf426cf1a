"""The summary that a run prints. It reads only the result, so a stored one can be summarised too."""

from __future__ import annotations

from .derived import averages_after_backward, job_size, kept_blocks, shard_count
from .flags import Json, flag_name
from .options import Options
from .result import (
    ConfigFileSection,
    EnergySection,
    EpochSection,
    LinkSection,
    MemorySection,
    ModelSection,
    Result,
    timed_steps,
)
from .stats import STEPS_FOR_INTERVAL
from .text import Rows, check_text, labelled, recipe_text, size_text, those_that_apply, wiring_text

DATA_TEXT = "{rows:,} rows of column {column}, {rows_truncated:,} truncated, {rows_skipped:,} skipped"
UNLIKE_LENGTHS = 1.25  # By this factor, the timed documents are no longer like those of the epoch.


def summary(result: Result) -> str:
    options = Options(**result["config"])
    rows = [
        *config_file_rows(result.get("config_file")),
        *job_rows(result, options),
        *model_rows(result["model"]),
        *speed_rows(result, options),
        *memory_rows(result["memory"]),
        *spare_memory_rows(result, options),
    ]
    rows += cost_rows(result, options)
    if link := result["link"]:
        rows += link_rows(link, overlaps=not averages_after_backward(options))
    rows += compile_rows(result, options)
    rows += training_rows(result, options)
    if profile := result.get("profile"):
        rows += profile_rows(profile)
    if result["error"]:
        rows.append(("status", result["error"]))
    rows += [("warning", warning["message"]) for warning in result["warnings"]]
    return labelled(rows)


def config_file_rows(account: ConfigFileSection | None) -> list[tuple[str, str]]:
    if account is None:
        return []
    keys = dict.fromkeys(key for difference in account["not_reproduced"] for key in difference["keys"])
    rows = [
        ("config file", f"{account['path']} ({account['tool']}), of which {len(account['used'])} key(s) are used"),
        ("  no bearing", ", ".join(account["no_bearing"])),
        ("  overridden", ", ".join(map(flag_name, account["overridden"]))),
        ("  DIFFERS", f"the job differs from the file's in {', '.join(keys)}; the warnings say how" if keys else ""),
    ]
    return [(label, text) for label, text in rows if text]


def layout_text(result: Result, options: Options) -> str:
    layout = {
        "no GPU": options.device == "cpu",
        options.strategy: options.strategy != "auto",
        f"one SIMULATED rank of {options.simulate_world_size}": result.get("simulation"),
        f"shards of {options.shard_size}": options.shard_size,
        "no resharding": options.no_reshard_after_forward,
        f"{options.keep_gathered} block(s) kept gathered": options.keep_gathered,
        "CPU offload": options.cpu_offload,
    }
    return ", ".join([f"{options.devices} x {result['environment']['device_name']}", *those_that_apply(layout)])


def job_rows(result: Result, options: Options) -> Rows:
    model = result["model"]
    weights = "loaded weights" if options.load_weights else "random weights"
    length = f"up to {options.seq_length}" if options.var_seq_length else options.seq_length
    yield "model", f"{options.model} ({model['layers']} layers, {model['config_source']} config, {weights})"
    yield "recipe", recipe_text(options)
    yield "devices", layout_text(result, options)
    yield "step", f"{options.grad_acc_steps} x {options.mbs} row(s) of {length} tokens a rank"
    if options.packing:
        timed = timed_steps(result["steps"])
        filled = sum(step["tokens"] for step in timed) / sum(step["slots"] for step in timed)
        yield "", f"packed: {filled:.1%} of the slots are tokens"
    yield "data", DATA_TEXT.format(**result["data"]) if result["data"] else "random tokens"
    if load := result.get("expert_load"):
        spread = f"{load['median']:.1f} x the mean in the median layer, and {load['worst']:.1f} x in the worst"
        yield "expert load", f"the busiest expert gets {spread}"


def adapters_text(model: ModelSection) -> str:
    """The adapted layers, by their rank. A result of an earlier release has no ranks."""
    by_rank: dict[int | None, list[str]] = {}
    for name, count in model.get("adapted_layers", {}).items():
        rank = model.get("adapter_ranks", {}).get(name)
        by_rank.setdefault(rank, []).append(f"{count} x {name}")
    return "; ".join(", ".join(layers) + (f" at rank {rank}" if rank else "") for rank, layers in by_rank.items())


def model_rows(model: ModelSection) -> list[tuple[str, str]]:
    base = model["parameters_base"] or 1

    def shares(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} ({count / base:.0%})" for name, count in counts.items())

    counts = f"{base:,} base, {model['parameters_trainable']:,} trainable"
    if model.get("parameters_quantised"):
        counts += f", {model['parameters_quantised']:,} in {model.get('four_bit_type', 'NF4')}"
    rows = [
        ("LoRA on", adapters_text(model)),
        ("not on", shares(model.get("unadapted_parameters", {}))),
        ("idle towers", shares(model.get("idle_parameters", {}))),
        ("weights", model.get("weight_form")),
        ("parameters", counts + "\n"),  # The figures follow, after an empty line.
    ]
    return [(label, text) for label, text in rows if text]


def speed_rows(result: Result, options: Options) -> Rows:
    speed = result["throughput"]
    interval = f"no interval from fewer than {STEPS_FOR_INTERVAL} timed steps"
    if speed["ci95_low"] is not None:
        interval = f"95% interval {speed['ci95_low']:,.0f} to {speed['ci95_high']:,.0f}"
    if result.get("simulation"):
        interval += "; communication is left out"
    yield "tokens/s/GPU", f"{speed['tokens_per_second_per_gpu']:,.0f} ({interval})"
    if options.devices > 1:
        yield "tokens/s", f"{speed['tokens_per_second_total']:,.0f} on all ranks together"
    median_ms = speed["step_median_seconds"] * 1e3
    p90_ms = speed["step_p90_seconds"] * 1e3
    yield "step time", f"median {median_ms:,.1f} ms, p90 {p90_ms:,.1f} ms"
    if waited := result["timing"].get("data_wait_seconds"):
        waited_ms = waited / len(timed_steps(result["steps"])) * 1e3
        yield "", f"{waited_ms:.2f} ms a step on the host, waiting for batches"
    yield "MFU", mfu_text(result, options)


def mfu_text(result: Result, options: Options) -> str:
    speed = result["throughput"]
    if speed["mfu"] is None:
        lacks_rate = options.device == "cuda" and str(speed["mfu_reason"]).startswith("no datasheet rate")
        remedy = "; give --peak-tflops" if lacks_rate and result["command"] else ""  # A trainer has no flags.
        return f"unknown: {speed['mfu_reason']}{remedy}"
    peak = f" of the {options.peak_tflops:g} TFLOP/s that were given" if options.peak_tflops else ""
    return f"{speed['mfu']:.1%}{peak}"


def cost_rows(result: Result, options: Options) -> Rows:
    if epoch := result.get("epoch"):
        yield from epoch_rows(epoch, options)
    if options.price:
        tokens_per_hour = 3600 * (result["throughput"]["tokens_per_second_per_gpu"] or 0)
        cost = cost_text(options.price * 1e6 / tokens_per_hour)
        yield "cost", f"{cost} for a million of the timed tokens, at {options.price:g} a GPU-hour"
    if energy := result.get("energy"):
        is_shared = any(warning["code"] == "gpu_shared" for warning in result["warnings"])
        yield "energy", energy_text(energy, is_shared)


def cost_text(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 0.1 else f"{cost:.2g}"


def time_and_cost_text(hours: float, cost: float | None) -> str:
    span = f"{hours:,.1f} hours"
    if hours < 1:
        span = f"{hours * 60:.1f} minutes" if hours >= 1 / 60 else f"{hours * 3600:.1f} s"
    return span if cost is None else f"{span}, at a cost of {cost_text(cost)}"


def epoch_rows(epoch: EpochSection, options: Options) -> Rows:
    if epoch["hours"] is None:
        yield "epoch", f"unknown: {epoch['reason']}"
        return
    size = f"{epoch['tokens']:,} tokens in {epoch['rows']:,} rows"
    if epoch["estimated"]:
        source = "of its first rows" if epoch["sampled_from_start"] else "rows"
        size = f"about {size}, by a sample of {epoch['sampled_rows']:,} {source}"
    yield "epoch", size
    devices = f"on {job_size(options)} device(s)"
    if options.simulate_world_size:
        devices += ", AT LEAST, since communication is left out"
    yield "", f"{time_and_cost_text(epoch['hours'], epoch['cost'])}, {devices}"
    if options.epochs not in (None, 1):
        yield "", f"{options.epochs:g} epochs: {time_and_cost_text(epoch['total_hours'], epoch['total_cost'])}"
    ratio = epoch["timed_length_ratio"]
    if (options.packing or options.var_seq_length) and max(ratio, 1 / ratio) > UNLIKE_LENGTHS:
        cause = f"the timed documents are {ratio:.2f} x as long as the epoch's"
        yield "", f"that is rough, since {cause}; shuffle the rows, or raise --max-steps"


def energy_text(energy: EnergySection, is_shared: bool) -> str:
    if energy["mean_watts"] is None:
        return f"unknown: {energy['reason']}"
    others = ", with all that shared them" if is_shared else ""
    power = f"a mean of {energy['mean_watts']:,.0f} W on {energy['cards']} card(s){others}"
    return f"{energy['joules_per_token']:.3g} J a token, at {power}"


def memory_rows(memory: MemorySection) -> Rows:
    peaks = f"host {size_text(memory['host_peak_bytes'] or 0)}"
    if memory["peak_allocated_bytes"] is not None:
        allocated = size_text(memory["peak_allocated_bytes"])
        reserved = size_text(memory["peak_reserved_bytes"] or 0)
        peaks = f"{allocated} allocated, {reserved} reserved; {peaks}"
    yield "peak memory", peaks
    parts = {key.removesuffix("_bytes"): size for key, size in memory["by_component"].items() if size is not None}
    yield "", ", ".join(f"{name} {size_text(size)}" for name, size in parts.items())
    if offloaded := memory.get("offloaded_bytes"):
        yield "", f"{size_text(offloaded)} of activations a micro-batch go to the host"


def spare_memory_rows(result: Result, options: Options) -> Rows:
    """Where the peak is not the least that the job needs."""
    if options.keep_gathered and shard_count(options) > 1:
        layers = result["model"]["layers"]
        kept = f"{len(kept_blocks(options, layers))} of {layers} blocks kept gathered"
        yield "", f"that includes {kept}; --keep-gathered 0 gives the lean run"
    if "keep_attention" in result.get("fast_extras", ()):
        yield "", "that includes attention's output, which --fast kept; --no-keep-attention gives the lean run"


def link_rows(link: LinkSection, overlaps: bool = True) -> list[tuple[str, str]]:
    spread = link["spread"] or {}
    slowest = min(link["ranks"], key=lambda rank: rank["matmul_flops_per_second"])["rank"]
    sent = f"each rank sends {size_text(link['bytes_per_step'])} a step, in {link['seconds_per_step'] * 1e3:,.1f} ms"
    hidden = "some" if overlaps else "none"
    spreads = f"time {spread['seconds']:.1%}, tokens {spread['tokens']:.1%}"
    return [
        ("links", wiring_text(link)),
        ("", f"{sent}: {link['share_of_step']:.0%} of the step, {hidden} of it behind compute"),
        ("rank spread", f"{spreads}, matmul rate {spread['matmul_flops_per_second']:.1%} (lowest on rank {slowest})"),
    ]


def compile_text(result: Result, options: Options) -> str:
    compiled = result["compile"]
    if options.jit_backend != "eager":
        text = f"{compiled['seconds']:.1f} s"
        if compiled["cache_hits"]:
            text += f" with {compiled['cache_hits']} cache hit(s)"
        if result["check"]:
            text += f" (first {result['check']['compile_seconds']:.1f} s, in the check)"
        return f"{text}, {compiled['graphs']} graph(s), run by {', '.join(compiled['executors'])}"
    if warmup := result["timing"].get("length_warmup_seconds"):
        return f"{warmup:.1f} s for a first pass at each length, which a real job also pays"
    if compiled["seconds"] and options.device == "cuda":
        return f"{compiled['seconds']:.1f} s, by Triton"
    return "none"


def compile_rows(result: Result, options: Options) -> Rows:
    if options.kernels == "fused":
        for change in result["model"].get("kernel_changes", []):
            yield "kernels", change
    yield "compile", compile_text(result, options)
    for fallback in result["compile"]["fallbacks"]:
        yield "fell back", fallback


def training_rows(result: Result, options: Options) -> Rows:
    timed = timed_steps(result["steps"])
    timing = result["timing"]
    yield "steps", f"{len(timed)} timed, {options.skip_iters} warm-up, after {timing['setup_seconds']:.1f} s of set-up"
    if resumed := result.get("resumed_from"):
        yield "resumed", resumed
    if saved := result.get("saved"):
        yield "saved", f"{saved[-1]} ({len(saved)} in all, in {timing['save_seconds']:.1f} s outside the timing)"
    if result.get("simulation"):
        yield "loss", "means nothing in a simulation"
    else:
        yield "loss", f"{result['steps'][0]['loss']:.4f} at the first step, {timed[-1]['loss']:.4f} at the last"
    if result["check"]:
        yield "check", f"passed: {check_text(result['check'])}"
    if options.fp8:
        yield "FP8", fp8_text(result)


def fp8_text(result: Result) -> str:
    share = result["model"]["parameters_fp8"] / (result["model"]["parameters_base"] or 1)
    cost = result["check"]["fp8"] if result["check"] else None
    if cost is None:
        return f"{share:.0%} of the base weights; add --check for the error against bfloat16"
    return (
        f"{share:.0%} of the base weights; over {cost['layers']} layers against stock bfloat16, the loss is "
        f"{cost['loss_error']:.2%} off, the median tensor {cost['median_tensor_error']:.1%} and the worst "
        f"{cost['worst_tensor_error']:.1%}"
    )


def profile_rows(profile: Json) -> list[tuple[str, str]]:
    rows = [("profile", f"{profile['steps']} more steps, in {profile['folder']}")]
    if "step_seconds" not in profile:
        return rows
    step = profile["step_seconds"]

    def shares(parts: Json) -> str:
        named = {key.removesuffix("_seconds").replace("_", " "): seconds for key, seconds in parts.items()}
        return ", ".join(f"{name} {seconds / step:.1%}" for name, seconds in named.items())

    rows += [
        ("", f"{step * 1e3:,.1f} ms each, against {profile['unprofiled_step_seconds'] * 1e3:,.1f} ms unprofiled"),
        ("  by phase", shares(profile["phases"]) if profile["phases"] else "unknown: a CUDA graph is one launch"),
        ("  by work", shares(profile["device"])),
    ]
    if hidden := profile["communication_hidden_seconds"]:
        rows.append(("", f"communication hidden behind that work: {hidden / step:.1%}"))
    return rows + [("  hint", hint["message"]) for hint in profile["hints"]]
