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

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FIELDS = {"step": int, "job": dict, "position": dict, "ranks": int}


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
    found = [(int(m[1]), path) for path in folder.iterdir() if (m := re.fullmatch(rf"step-(\d+){suffix}", path.name))]
    return [path for _, path in sorted(found, reverse=True)]


def examine(path: Path) -> Saved | str:
    """A complete step, or what is wrong with it. One that cannot be judged is an error, lest it be replaced."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has checkpoint format {manifest['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade peftbench, or choose another folder."
            )
        for name, size in manifest["file_bytes"].items():
            if (found := (path / name).stat().st_size) != size:
                return f"{path} is damaged: {name} has {found} bytes, not {size}."
        if all(isinstance(manifest[key], kind) for key, kind in FIELDS.items()):
            return Saved(path, **{key: manifest[key] for key in FIELDS})
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{path} is incomplete: it has no {Path(error.filename).name}."
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    return f"{path} is damaged: its {MANIFEST} is not a checkpoint's manifest."


def newest(path: Path) -> Saved:
    """The latest complete step of a save folder, or the step that `path` itself is."""
    skipped: list[str] = []
    try:
        for candidate in step_folders(path) or [path]:
            if isinstance(found := examine(candidate), Saved):
                return replace(found, skipped=tuple(skipped))
            skipped.append(found)
    except OSError as error:
        skipped.append(f"Cannot read {error.filename}: {error.strerror}.")
    raise CheckpointError(
        f"No complete checkpoint in {path}. {' '.join(skipped[-3:])} "
        "Give --resume an earlier run's --save-dir or one of its step-N folders, or drop it to start afresh."
    )


def require_same(saved: Saved, job: dict[str, Any]) -> None:
    """A label that the checkpoint lacks passes: the release that wrote it did not record that one."""
    differences = [
        f"{label} {json.dumps(saved.job[label])}, and this run has {json.dumps(value)}"
        for label, value in json.loads(json.dumps(job)).items()
        if saved.job.get(label, value) != value
    ]
    if differences:
        remedy = "Use what was saved, or drop --resume to start afresh."
        raise CheckpointError(f"{saved.path} was saved with {'; and with '.join(differences[:3])}. {remedy}")


def require_writable(folder: Path, first_step: int) -> None:
    """Make the folder. Refuse one with steps that a run from `first_step` would overwrite or mix with its own."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
        for found in map(examine, step_folders(folder)):
            if isinstance(found, Saved) and found.step > first_step:
                raise CheckpointError(
                    f"{folder} already holds {found.path.name}, and this run starts at step {first_step}. "
                    f"Continue from there with --resume {folder}, or choose another --save-dir."
                )
    except OSError as error:
        raise CheckpointError(f"Cannot write to {folder}: {error.strerror}. Choose another --save-dir.") from error


def begin(partial: Path, final: Path) -> None:
    if isinstance(examine(final), Saved):
        raise CheckpointError("a complete checkpoint of that name exists. Choose another --save-dir.")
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


def commit(partial: Path, final: Path, fields: dict[str, Any]) -> None:
    """The folder takes its final name only once every byte is on the disk."""
    sizes = {p.relative_to(partial).as_posix(): p.stat().st_size for p in sorted(partial.rglob("*")) if p.is_file()}
    manifest = {"format_version": FORMAT_VERSION, **fields, "file_bytes": sizes}
    (partial / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    for path in partial.glob("*.safetensors"):  # safetensors 0.8 ignores the umask, and lets only the owner read.
        with contextlib.suppress(OSError):
            shutil.copymode(partial / MANIFEST, path)
    for path in (*partial.rglob("*"), partial):
        sync(path)
    if final.exists():  # It is kept: it may be another program's, or hold a usable adapter.
        names = (final.with_suffix(f".damaged-{number}") for number in itertools.count(1))
        final.rename(next(name for name in names if not name.exists()))
    partial.rename(final)
    sync(final.parent)
