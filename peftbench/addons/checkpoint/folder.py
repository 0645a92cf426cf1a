"""The save folder: which of its steps are complete, and how one becomes so. Nothing here reads a tensor."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peftbench.core.output import json_text

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FIELDS = {"step": int, "job": dict, "position": dict, "ranks": int}
LARGEST_COUNT = 2**53  # Of steps, rows or ranks.


class CheckpointError(Exception):
    """Its message gives the cause and the remedy."""


@dataclass(frozen=True)
class Saved:
    path: Path
    step: int
    job: dict[str, Any]
    position: dict[str, Any]
    ranks: int
    skipped: tuple[str, ...] = ()  # Why each newer step folder was passed over.


def step_folders(folder: Path, suffix: str = "") -> list[Path]:
    """Newest first."""
    numbered = []
    for path in folder.iterdir():
        if match := re.fullmatch(rf"step-(\d+){suffix}", path.name):
            numbered.append((int(match[1]), path))
    return [path for _, path in sorted(numbered, reverse=True)]


def is_count(value: Any, least: int) -> bool:
    return type(value) is int and least <= value < LARGEST_COUNT


def bad_field(fields: dict[str, Any]) -> str | None:
    """The name of the first that a resumed run could not use."""
    for key, kind in FIELDS.items():
        if not isinstance(fields[key], kind):
            return key
    position = fields["position"]
    usable = {
        "step": is_count(fields["step"], 0),
        "ranks": is_count(fields["ranks"], 1),
        "position.rows": is_count(position.get("rows"), 0),
        "position.data": isinstance(position.get("data", {}), dict),
        "position.training": isinstance(position.get("training", {}), dict),
    }
    return next((name for name in usable if not usable[name]), None)


def examine(path: Path) -> Saved | str:
    """A complete step, or what is wrong with it. One that cannot be judged is an error, lest it be replaced."""
    not_a_manifest = f"{path} is damaged: its {MANIFEST} is not a checkpoint's manifest."
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has checkpoint format {manifest['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade peftbench, or choose another folder."
            )
        for name, saved_size in manifest["file_bytes"].items():
            size = (path / name).stat().st_size
            if size != saved_size:
                return f"{path} is damaged: {name} has {size} bytes, not {saved_size}."
        fields = {key: manifest[key] for key in FIELDS}
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{path} is incomplete: it has no {Path(error.filename).name}."
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return not_a_manifest
    if name := bad_field(fields):
        return f"{path} is damaged: its {MANIFEST} has no usable {name}."
    return Saved(path, **fields)


def newest(path: Path) -> Saved:
    """The latest complete step of a save folder, or the step that `path` itself is."""
    skipped: list[str] = []
    try:
        for candidate in step_folders(path) or [path]:
            outcome = examine(candidate)
            if isinstance(outcome, Saved):
                return replace(outcome, skipped=tuple(skipped))
            skipped.append(outcome)
    except OSError as error:
        skipped.append(f"Cannot read {error.filename}: {error.strerror}.")
    raise CheckpointError(
        f"No complete checkpoint in {path}. {' '.join(skipped[-3:])} "
        "Give --resume an earlier run's --save-dir or one of its step-N folders, or drop it to start afresh."
    )


def require_same(saved: Saved, job: dict[str, Any]) -> None:
    """A label that the checkpoint lacks passes: the release that wrote it did not record that one."""
    as_in_a_manifest = json.loads(json_text(job))  # Where a tuple is a list.
    differences = []
    for label, value in as_in_a_manifest.items():
        if label in saved.job and saved.job[label] != value:
            differences.append(f"{label} {json.dumps(saved.job[label])}, and this run has {json.dumps(value)}")
    if differences:
        remedy = "Use what was saved, or drop --resume to start afresh."
        raise CheckpointError(f"{saved.path} was saved with {'; and with '.join(differences[:3])}. {remedy}")


def require_writable(folder: Path, first_step: int) -> None:
    """Make the folder. Refuse one with steps that a run from `first_step` would overwrite or mix with its own."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
        for saved in map(examine, step_folders(folder)):
            if isinstance(saved, Saved) and saved.step > first_step:
                raise CheckpointError(
                    f"{folder} already holds {saved.path.name}, and this run starts at step {first_step}. "
                    f"Continue from there with --resume {folder}, or choose another --save-dir."
                )
    except OSError as error:
        raise unwritable(folder, error) from error


def unwritable(folder: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot write to {folder}: {error.strerror}. Choose another --save-dir.")


def require_absent(final: Path) -> None:
    if isinstance(examine(final), Saved):
        raise CheckpointError("a complete checkpoint of that name exists. Choose another --save-dir.")


def begin(partial: Path, final: Path) -> None:
    """Make `partial` an empty folder, and clear away what any interrupted save has left."""
    require_absent(final)
    partial.mkdir(parents=True, exist_ok=True)
    for stale in step_folders(partial.parent, r"\.partial"):
        shutil.rmtree(stale)
    partial.mkdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_manifest(path: Path, fields: dict[str, Any]) -> None:
    files = [file for file in sorted(path.rglob("*")) if file.is_file()]
    sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in files}
    manifest = {"format_version": FORMAT_VERSION, **fields, "file_bytes": sizes}
    (path / MANIFEST).write_text(json_text(manifest))


def set_aside(damaged: Path) -> None:
    """The folder is kept: it may be another program's, or hold a usable adapter."""
    for number in itertools.count(1):
        name = damaged.with_suffix(f".damaged-{number}")
        if not name.exists():
            damaged.rename(name)
            return


def commit(partial: Path, final: Path, fields: dict[str, Any]) -> None:
    """The folder takes its final name only once every byte is on the disk."""
    write_manifest(partial, fields)
    for path in partial.glob("*.safetensors"):  # safetensors 0.8 ignores the umask, and lets only the owner read.
        with contextlib.suppress(OSError):
            shutil.copymode(partial / MANIFEST, path)
    for path in (*partial.rglob("*"), partial):
        sync(path)
    if final.exists():
        require_absent(final)
        set_aside(final)
    partial.rename(final)
    sync(final.parent)
