"""Hand a finished result to TensorBoard or Weights & Biases. Nothing here runs beside the steps."""

import configparser
import contextlib
import importlib.util
import json
import math
import netrc
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]


def wandb_can_log() -> bool:
    """Looks where W&B does. Asking W&B itself would start its service, and importing it wraps standard output."""
    files, root = configparser.ConfigParser(interpolation=None), Path(os.environ.get("WANDB_DIR", "."))
    shared = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")).expanduser()
    with contextlib.suppress(configparser.Error, ValueError):
        files.read(folder / "settings" for folder in (shared, root / "wandb", root / ".wandb"))

    def setting(name: str) -> str:
        return os.environ.get(f"WANDB_{name.upper()}") or files.get("default", name, fallback="")

    if setting("mode") in ("offline", "dryrun", "disabled") or setting("api_key") or setting("identity_token_file"):
        return True
    host = urlsplit(setting("base_url")).netloc or "api.wandb.ai"
    for path in [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            entry = netrc.netrc(os.path.expanduser(path)).authenticators(host)
            return bool(entry and entry[2])
    return False


def require(names: list[str]) -> None:
    """Refuse before the run what would fail after it."""
    for name in names:
        if name not in WRITERS:
            raise ValueError(f"--report-to takes {' and '.join(WRITERS)}, not {name}.")
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # A folder of logs with its name passes for a namespace package.
            raise ValueError(f"--report-to {name} needs the {name} package: pip install '.[{name}]'")
    if "wandb" in names and not wandb_can_log():
        raise ValueError("W&B has no credentials. Run wandb login, set WANDB_API_KEY, or set WANDB_MODE=offline.")


def numbers(section: str, values: Json) -> dict[str, float]:
    return {f"{section}/{key}": v for key, v in values.items() if type(v) in (int, float) and math.isfinite(v)}


def to_tensorboard(steps: dict[int, Json], headline: Json, config: Json, folder: Path | None) -> str:
    from torch.utils.tensorboard import SummaryWriter

    # Purging hides the steps that an earlier run logged past the checkpoint that this one resumed.
    with SummaryWriter(folder and str(folder / "tensorboard"), purge_step=min(steps, default=None)) as writer:
        last = max(steps, default=0)
        for number, figures in (*steps.items(), (last, headline)):
            for tag, value in figures.items():
                writer.add_scalar(tag, value, number)
        writer.add_text("config", f"```json\n{json.dumps(config, indent=1)}\n```", last)
        return writer.get_logdir()


def to_wandb(steps: dict[int, Json], headline: Json, config: Json, folder: Path | None) -> str:
    import wandb

    # The run is over, so W&B's own view of the console and the machine would show only idleness.
    idle: Json = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    settings = wandb.Settings(console="off", silent=True, **idle)
    project = os.environ.get("WANDB_PROJECT", "peftbench")
    with wandb.init(project=project, dir=folder, config=config, settings=settings, reinit="create_new") as run:
        for number, figures in steps.items():
            run.log(figures, step=number, commit=True)
        run.summary.update(headline)
        return str(Path(run.dir).parent) if run.offline or run.disabled else str(run.url)


WRITERS = {"tensorboard": to_tensorboard, "wandb": to_wandb}


def report(name: str, result: Json, folder: Path | None) -> str:
    """Log a schema-1 result under `folder`, or in the tracker's usual place. Returns where it went."""
    steps: dict[int, Json] = {}
    headline: Json = {}
    for step in result["steps"]:
        figures = {key: step[key] for key in ("loss", "grad_norm", "seconds")}
        figures["tokens_per_second"] = step["tokens"] / step["seconds"] if step["seconds"] else None
        steps[step["step"]] = numbers("train", figures)
    for section in ("throughput", "memory", "compile", "timing"):
        headline |= numbers(section, result.get(section) or {})
    config = result["config"] | {key: result[key] for key in ("command", "status", "environment")}
    return WRITERS[name](steps, headline, {key: value for key, value in config.items() if value is not None}, folder)
