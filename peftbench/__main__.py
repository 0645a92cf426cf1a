"""`peftbench NAME`: hand the remaining arguments to a command."""

import argparse
import importlib
import io
import sys

COMMANDS = {
    "run": "one benchmark run; the same as benchmark-peft",
    "plan": "estimate, with no GPU, what fits and how it scales",
    "sweep": "run a grid of configurations, here or on Slurm, or search for the fastest",
    "compare": "compare results, with intervals that allow for noise; a gate for CI",
    "report": "draw results as one HTML page, or as SVG or PNG",
    "graphs": "time each graph of a step under eager, inductor and Thunder",
    "peers": "the same job through transformers, Liger, Unsloth and our recipes",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="peftbench", description="Benchmark LoRA fine-tuning.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    command = parser.parse_args(sys.argv[1:2]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A table can hold names that the locale lacks.
    try:
        module = importlib.import_module(f"peftbench.commands.{command}")
    except ModuleNotFoundError as missing:
        print(f"Error: {missing}. In peftbench's folder, run: pip install .", file=sys.stderr)
        return 2
    return module.main(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
