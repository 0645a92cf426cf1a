"""The start of a run as a program: the options are read before the libraries are."""

from __future__ import annotations

import atexit
import contextlib
import gc
import sys
import time
from collections.abc import Iterator

from .command_line import parse_options

STARTED = time.perf_counter()


@contextlib.contextmanager
def importing_libraries(as_program: bool) -> Iterator[None]:
    """Goes around the imports of torch and the rest, which take several seconds."""
    if not as_program:
        yield
        return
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
