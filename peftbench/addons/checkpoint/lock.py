"""One run at a time in a save folder. The system drops the lock of a process that dies, so none goes stale."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from .folder import CheckpointError, unwritable
from .job import Warn

LOCK = ".lock"
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # As on Lustre that is mounted without flock.


def is_still_at(descriptor: int, path: Path) -> bool:
    """The run before may have removed the file after this one opened it."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def take_lock(descriptor: int, folder: Path, warn: Warn) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise CheckpointError(
            f"Another run is saving to {folder}. Wait for it, or choose another --save-dir."
        ) from error
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        message = f"{folder} cannot be locked ({error.strerror}), so a second run there would not be refused."
        warn("save_dir_unlocked", f"{message} Give each run a --save-dir of its own.")


def open_locked(folder: Path, warn: Warn) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.ExitStack() as cleanup:
            descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            cleanup.callback(os.close, descriptor)
            take_lock(descriptor, folder, warn)
            if is_still_at(descriptor, folder / LOCK):
                cleanup.pop_all()
                return descriptor


@contextlib.contextmanager
def locked(folder: Path, warn: Warn) -> Iterator[None]:
    """Make the folder, and refuse it if another run has it. One rank calls it."""
    try:
        descriptor = open_locked(folder, warn)
    except OSError as error:
        raise unwritable(folder, error) from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / LOCK).unlink()
        os.close(descriptor)
