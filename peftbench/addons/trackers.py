"""Hand a finished result to TensorBoard or Weights & Biases. Nothing here runs beside the steps."""

import configparser
import contextlib
import importlib.util
import json
import math
import netrc
import os
from pathlib import Path
from urllib.parse import urlsplit

from peftbench.core.flags import Json

HEADLINE_SECTIONS = ("throughput", "memory", "compile", "timing")


def wandb_setting(name: str) -> str:
    """From the environment, else from W&B's settings files. Empty if it is not set."""
    if value := os.environ.get(f"WANDB_{name.upper()}"):
        return value
    user_folder = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")).expanduser()
    root = Path(os.environ.get("WANDB_DIR", "."))
    settings = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, ValueError):
        settings.read(folder / "settings" for folder in (user_folder, root / "wandb", root / ".wandb"))
    return settings.get("default", name, fallback="")


def netrc_has_password(host: str) -> bool:
    """The first file that can be read decides."""
    paths = [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]
    for path in paths:
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            entry = netrc.netrc(os.path.expanduser(path)).authenticators(host)
            if entry is None:
                return False
            _login, _account, password = entry
            return bool(password)
    return False


def wandb_can_log() -> bool:
    """Looks where W&B does. Asking W&B itself would start its service, and importing it wraps standard output."""
    if wandb_setting("mode") in ("offline", "dryrun", "disabled"):
        return True
    if wandb_setting("api_key") or wandb_setting("identity_token_file"):
        return True
    return netrc_has_password(urlsplit(wandb_setting("base_url")).netloc or "api.wandb.ai")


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
    """The finite ones, by their tags. A bool is not among them."""
    return {
        f"{section}/{key}": value
        for key, value in values.items()
        if type(value) in (int, float) and math.isfinite(value)
    }


def to_tensorboard(steps: dict[int, Json], headline: Json, config: Json, folder: Path | None) -> str:
    from torch.utils.tensorboard import SummaryWriter

    log_dir = None if folder is None else str(folder / "tensorboard")
    last_step = max(steps, default=0)
    # Purging hides the steps that an earlier run logged past the checkpoint that this one resumed.
    with SummaryWriter(log_dir, purge_step=min(steps, default=None)) as writer:
        for step, figures in steps.items():
            for tag, value in figures.items():
                writer.add_scalar(tag, value, step)
        for tag, value in headline.items():
            writer.add_scalar(tag, value, last_step)
        writer.add_text("config", f"```json\n{json.dumps(config, indent=1)}\n```", last_step)
        return writer.get_logdir()


def to_wandb(steps: dict[int, Json], headline: Json, config: Json, folder: Path | None) -> str:
    import wandb

    # The run is over, so W&B's own view of the console and the machine would show only idleness.
    no_monitoring: Json = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    settings = wandb.Settings(console="off", silent=True, **no_monitoring)
    project = os.environ.get("WANDB_PROJECT", "peftbench")
    with wandb.init(project=project, dir=folder, config=config, settings=settings, reinit="create_new") as run:
        for step, figures in steps.items():
            run.log(figures, step=step, commit=True)
        run.summary.update(headline)
        if run.offline or run.disabled:
            return str(Path(run.dir).parent)
        return str(run.url)


WRITERS = {"tensorboard": to_tensorboard, "wandb": to_wandb}


def step_figures(step: Json) -> dict[str, float]:
    figures = {key: step[key] for key in ("loss", "grad_norm", "seconds")}
    if step["seconds"]:
        figures["tokens_per_second"] = step["tokens"] / step["seconds"]
    return numbers("train", figures)


def report(name: str, result: Json, folder: Path | None) -> str:
    """Log a schema-1 result under `folder`, or in the tracker's usual place. Returns where it went."""
    steps = {step["step"]: step_figures(step) for step in result["steps"]}
    headline: Json = {}
    for section in HEADLINE_SECTIONS:
        headline |= numbers(section, result.get(section) or {})
    described = result["config"] | {key: result[key] for key in ("command", "status", "environment")}
    config = {key: value for key, value in described.items() if value is not None}
    return WRITERS[name](steps, headline, config, folder)
