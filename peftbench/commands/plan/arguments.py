"""The flags that `plan` has beside those of a run, and the job that they all give."""

import argparse
from pathlib import Path

from peftbench.core import command_line
from peftbench.core.fast import choose_lean
from peftbench.core.file_flags import flags_of_file, naming_the_file
from peftbench.core.flags import Json, Parser, RaisingParser, UsageError, name_list, number
from peftbench.core.hardware import GPUS
from peftbench.core.limits import MOST_RANKS
from peftbench.core.options import FSDP2_OPTIONS, Options
from peftbench.core.resolve import resolve_options
from peftbench.core.spare_memory import Extras

from .choose.recipes import why_not_on

CHOOSING_FLAGS = ("price", "epochs", "tokens", "measured")
OF_ONE_CARD = {"--gpu-memory": "gpu_memory", "--link-speed": "link_speed", "--peak-tflops": "peak_tflops"}


def add_arguments(parser: Parser) -> None:
    count = number(int, 1, 2**16)
    positive = number(float, 1e-6, 10**9)
    add = parser.add_argument
    gpu_help = f"one or more of {', '.join(GPUS)} (default: h100)"
    add("--gpu", type=gpu_kinds, default="h100", metavar="NAMES", help=gpu_help)
    gpus_help = "how many, on all nodes together (default: --devices); also the most to choose (default: a node)"
    add("--gpus", type=count, metavar="N", help=gpus_help)
    add("--price", type=prices, metavar="PRICES", help="of one GPU for an hour, such as 2.5 or h100=2.5,l40s=0.9")
    add("--tokens", type=number(float, 1, 10**18), metavar="N", help="in an epoch, such as 2e8 (default: --dataset's)")
    add("--epochs", type=positive, metavar="X", help="(default: 1)")
    measured_help = "a result of this job, to stand in for the estimate; it may be given again"
    add("--measured", action="append", metavar="FILE", help=measured_help)
    add("--gpu-memory", type=positive, metavar="GIB", help="in place of the GPU's own")
    add("--peak-tflops", type=positive, metavar="X", help="dense, in the job's dtype, in place of the GPU's own")
    add("--gpus-per-node", type=count, default=8, metavar="N", help="(default: 8)")
    link_help = "bus bandwidth in a node, as a run reports it (default: by --gpu)"
    add("--link-speed", type=positive, metavar="GB/S", help=link_help)
    add("--network-speed", type=positive, default=50, metavar="GB/S", help="of each node, to the others (default: 50)")
    add_either = parser.add_mutually_exclusive_group().add_argument
    add_either("--mfu", type=number(float, 1e-6, 1), metavar="SHARE", help="(default: 0.4 in stock eager, else 0.5)")
    add_either("--one-gpu-rate", type=positive, metavar="TOKENS/S", help="a measured speed, in place of --mfu")


def gpu_kinds(text: str) -> str:
    """Checked, and joined by commas."""
    kinds = name_list(text.lower())
    for kind in kinds:
        if kind not in GPUS:
            raise argparse.ArgumentTypeError(
                f"invalid choice: {kind!r}. Choose from {', '.join(GPUS)}, and for another card name the nearest, with "
                "--peak-tflops, --gpu-memory and --link-speed"
            )
    return ",".join(dict.fromkeys(kinds))


def prices(text: str) -> dict[str | None, float]:
    """By kind of GPU. A price that names none is under None."""
    parse_price = number(float, 1e-9, 10**9)
    if "=" not in text:
        return {None: parse_price(text)}
    by_kind: dict[str | None, float] = {}
    for pair in name_list(text.lower()):
        kind, equals, price = (part.strip() for part in pair.partition("="))
        if not equals or kind in by_kind:
            raise argparse.ArgumentTypeError(f"{text!r} does not give each kind one price, as h100=2.5,l40s=0.9 does")
        by_kind[kind] = parse_price(price)
    return by_kind


def settle(own: argparse.Namespace, job_argv: list[str]) -> Options:
    """Fill in what follows from this command's own options, and return the job as given."""
    given = command_line.parse_flags(job_argv)
    typed = command_line.given_flags(command_line.build_parser(RaisingParser), job_argv)
    take_abbreviated(own, typed)
    settle_cards(own)
    own.fixed = {name for name, value in (flags_of_file(given.config) | typed).items() if value != "auto"}
    own.asks_for_choices = len(own.kinds) > 1 or any(getattr(own, name) for name in CHOOSING_FLAGS)
    own.chooses = own.asks_for_choices or bool(typed.get("dataset"))
    own.asks_for_float32 = given.dtype == "float32"
    if own.gpus and "devices" in flags_of_file(given.config):  # --gpus overrides the file's.
        given = command_line.parse_flags([*job_argv, f"--devices={own.gpus}"])
    own.keeps_strategy = given.strategy != "auto" or any(getattr(given, name) for name in FSDP2_OPTIONS)
    gives_count = own.gpus or given.devices or given.simulate_world_size
    own.gpus = gpus_asked_for(own, given)
    own.most_gpus = own.gpus if gives_count else own.gpus_per_node
    require_plannable(own, given)
    job = job_on_first_kind(own, given, job_argv)
    own.epochs = own.epochs or job.epochs
    return job


def take_abbreviated(own: argparse.Namespace, typed: Json) -> None:
    """A run has these flags too, and its parser takes their abbreviations."""
    own.epochs = own.epochs or typed.get("epochs")
    own.peak_tflops = own.peak_tflops or typed.get("peak_tflops")
    if typed.get("price") and not own.price:
        own.price = {None: typed["price"]}


def settle_cards(own: argparse.Namespace) -> None:
    """Set `kinds` and `prices`. `gpu` becomes the first kind, on which the job as given is planned."""
    own.kinds = own.gpu.split(",")
    own.gpu = own.kinds[0]
    own.prices = own.price or {}
    if None in own.prices:
        own.prices = {own.gpu: own.prices[None]}
    if unknown := sorted(own.prices.keys() - own.kinds):
        raise UsageError(f"--price names {unknown[0]}, and --gpu is {','.join(own.kinds)}. Make them agree.")
    for kind in own.kinds:
        if own.prices and kind not in own.prices:
            example = ",".join(f"{kind}=PRICE" for kind in own.kinds)
            raise UsageError(f"--price has none for the {kind}. Give one for each kind, as in --price {example}.")
    for flag, name in OF_ONE_CARD.items():
        if getattr(own, name) and len(own.kinds) > 1:
            raise UsageError(f"{flag} describes one kind of GPU, and --gpu names {len(own.kinds)}. Plan each alone.")


def job_on_first_kind(own: argparse.Namespace, given: Options, job_argv: list[str]) -> Options:
    """It also sets `extras`, which --fast chooses anew for each layout."""
    gpu = GPUS[own.gpu]
    if gpu.is_before_ampere and given.dtype == "auto":
        job_argv = [*job_argv, "--dtype=float32"]
    if not given.simulate_world_size:
        job_argv = [*job_argv, f"--devices={own.gpus}"]
    job = command_line.read_options(job_argv)
    with naming_the_file(job.config):
        job = resolve_options(job, any_gpu=True)
    own.extras = Extras()
    if job.fast and not (gpu.is_before_ampere or gpu.is_amd):
        lean, own.extras = choose_lean(job, job_argv, any_gpu=True)
        job = own.extras.added_to(lean, round((own.gpu_memory or gpu.memory_gib) * 2**30))
    if reason := why_not_on(gpu, job):
        raise UsageError(f"the {own.gpu} {reason}, or choose another --gpu.")
    return job


def gpus_asked_for(own: argparse.Namespace, given: argparse.Namespace) -> int:
    counts = {own.gpus, given.devices, given.simulate_world_size} - {None}
    if len(counts) > 1:
        raise UsageError("--gpus, --devices and --simulate-world-size disagree. Give one.")
    return counts.pop() if counts else 1


def require_plannable(own: argparse.Namespace, given: argparse.Namespace) -> None:
    if max(own.gpus, own.gpus_per_node) > MOST_RANKS:
        raise UsageError(f"a plan has a limit of {MOST_RANKS:,} GPUs. Lower --gpus or --gpus-per-node.")
    if own.gpus > own.gpus_per_node and own.gpus % own.gpus_per_node:
        raise UsageError(f"{own.gpus} GPUs do not fill nodes of {own.gpus_per_node}. Change --gpus or --gpus-per-node.")
    if given.device == "cpu":
        raise UsageError("a plan is for GPUs. Drop --device cpu.")
    for path in own.measured or ():
        if given.output and Path(given.output).resolve() == Path(path).resolve():
            raise UsageError(f"--output would replace --measured {path}. Choose another file.")
