"""`peftbench run` and `benchmark-peft`: one run, as benchmark_peft.py makes it."""

import importlib
import sys
from collections.abc import Sequence

from peftbench.core.startup import STARTED, importing_libraries


def main(argv: Sequence[str] | None = None) -> int:
    """Like the script, it ends by raising SystemExit."""
    if argv is not None:
        sys.argv[1:] = argv
    with importing_libraries(as_program=True):
        run = importlib.import_module("peftbench.core.run")
    sys.exit(run.main(started=STARTED))
