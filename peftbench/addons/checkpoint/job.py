"""What a checkpoint says of the run that saved it, and where a run that resumes it starts."""

import hashlib
import re
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .folder import CheckpointError, Saved, newest, require_same

DATA_FLAGS = ("dataset_column", "dataset_split", "seq_length", "var_seq_length", "packing")
TRAINING_FLAGS = ("lr", "dtype", "adapter_dtype", "lora_dropout", "fp8")
# Settings that change a model and none of its shapes. A whole config would differ between versions of transformers.
SETTINGS = ("num_attention_heads", "n_head", "hidden_act", "hidden_activation", "activation_function", "rope_theta")


def fingerprint(arrays: Iterable[Any]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]


def one_of_each(names: Iterable[str]) -> list[str]:
    """One tensor of each kind, whatever its layer. Merging an adapter changes some kinds and no others."""
    return list({re.sub(r"\d+", "", name): name for name in sorted(names)}.values())


def identify_job(
    o: Namespace, result: dict[str, Any], config: dict[str, Any], few_weights: Iterable[Any]
) -> dict[str, Any]:
    """What a run must share with the one that it resumes."""
    model = result["model"]
    job = {"the architecture": model["architecture"], "the number of base parameters": model["parameters_base"]}
    settings = config | (config.get("rope_parameters") or {})
    job |= {f"the config's {name}": settings[name] for name in SETTINGS if name in settings}
    job["--method"] = o.method
    if o.method == "full":
        return job
    device = result["environment"]["device_name"] if o.device == "cuda" else o.device  # GPU models draw differently.
    weights = f"random, from --seed {o.seed} on {device}"
    if o.load_weights:
        starts = (whole[...].flatten()[:256].float().numpy() for whole in few_weights)
        weights = f"loaded, with fingerprint {fingerprint(starts)}"
    job |= {"the base model's weights": weights, "--lora-rank": o.lora_rank, "--lora-alpha": float(o.lora_alpha)}
    return job | {"--lora-targets": sorted(model["adapted_layers"])}


def position(o: Namespace, rows: int, first_document: Any) -> dict[str, Any]:
    """Where the run is, and what a run that resumes it may change with a warning."""
    data = {"dataset": o.dataset and Path(o.dataset).name, "seed": None if o.dataset else o.seed}
    data |= {name: vars(o)[name] for name in DATA_FLAGS}
    data["first_document"] = fingerprint([first_document.astype("<i4")]) if o.dataset else None
    return {"rows": rows, "data": data, "training": {name: vars(o)[name] for name in TRAINING_FLAGS}}


def find_start(o: Namespace, job: dict[str, Any], warn: Callable[[str, str], None]) -> Saved:
    saved = newest(Path(o.resume))
    require_same(saved, job)
    if saved.step >= o.max_steps:
        raise CheckpointError(f"{saved.path} has done all of --max-steps {o.max_steps}. Raise --max-steps.")
    for message in saved.skipped:
        warn("checkpoint_skipped", message)
    if (left := o.max_steps - saved.step) <= o.skip_iters:
        message = f"The {left} step(s) that are left are all warm-up, so there are no figures."
        warn("nothing_timed", f"{message} Raise --max-steps.")
    return saved


def compare_position(saved: Saved, now: dict[str, Any], warn: Callable[[str, str], None]) -> None:
    for name, value in saved.position.get("training", {}).items():
        if (mine := now["training"].get(name, value)) != value:
            flag = f"--{name.replace('_', '-')}"
            warn("training_changed", f"{flag} was {value} in the saved run, and is {mine}. To keep it, give it again.")
    before, data = saved.position["data"], now["data"]
    if changed := next((name for name, value in data.items() if before.get(name, value) != value), None):
        cause = f"--{changed.replace('_', '-')} was {before[changed]}"
        if changed == "first_document":
            cause = "The data set began with other tokens, from another file or tokenizer,"
        row = saved.position["rows"]
        warn("data_changed", f"{cause} in the saved run. This one goes on at row {row:,} of other batches.")
