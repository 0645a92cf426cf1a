"""`peftbench run` and `benchmark-peft`: the script itself."""

import runpy
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    if argv is not None:
        sys.argv[1:] = argv
    # Run as a script, it answers --help before it imports torch. It ends by raising SystemExit.
    runpy.run_module("benchmark_peft", run_name="__main__", alter_sys=True)
    return 0
