"""The start of a run as a program: the options are read before the libraries are."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import time
from collections.abc import Iterator

from .command_line import parse_options

STARTED = time.perf_counter()


def reopen_closed_streams() -> None:
    """Or the next file to be opened would take a closed one's descriptor, and get what is printed."""
    for descriptor, name, access in ((1, "stdout", os.O_RDONLY), (2, "stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, access), descriptor)  # Standard output still refuses every write.
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))


@contextlib.contextmanager
def importing_libraries(as_program: bool) -> Iterator[None]:
    """Goes around the imports of torch and the rest, which take several seconds."""
    if not as_program:
        yield
        return
    reopen_closed_streams()
    parse_options()  # --help and bad options answer now.
    gc.disable()  # The imports leave little garbage, and looking for it slows them.
    try:
        yield
    except ModuleNotFoundError as missing:
        print(f"Error: {missing}. Run: pip install -r requirements.txt", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Nor need later collections search the modules.
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton reports what is never collected as leaks.
