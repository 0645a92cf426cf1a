"""Measure the speed and memory of LoRA fine-tuning on a Hugging Face causal LM.

  python benchmark_peft.py --model tiny
  python benchmark_peft.py --model meta-llama/Llama-3.1-8B --seq-length 4096 --fast --check
  python benchmark_peft.py --jit-backend thunder --output result.json
  python benchmark_peft.py --config sft.yaml --mbs 4 --no-gradient-checkpointing
  torchrun --nproc_per_node=8 benchmark_peft.py --strategy fsdp2

Exit status: 0 done, 2 bad options or input, 3 out of memory, 4 check failed, 130 interrupted, 1 anything else.
"""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Sequence

from .derived import launched_ranks, ranks_here, sharding_flags, usual_adapter_dtype
from .file_flags import flags_of_file, naming_the_file, negations, read_config_file
from .flags import Affects, Flag, Heading, Json, Parser, RaisingParser, as_flags, exiting_on_usage_errors, flag_name
from .options import FAST_CHOICES, FAST_EXTRAS, FAST_RECIPE, FLAGS, KERNEL_ADDONS, Options, default_options
from .validation import require_supported_system, validate


def spellings(name: str, declared: Flag) -> list[str]:
    return [flag_name(name), declared.alias] if declared.alias else [flag_name(name)]


def kept_abbreviations(flags: dict[str, Flag]) -> dict[str, list[str]]:
    """For each flag, the abbreviations that a later release's flags would make ambiguous."""
    owners: dict[str, list[str]] = {}  # By each start of a spelling, the flags that have it.
    for name, declared in flags.items():
        for spelling in spellings(name, declared):
            for length in range(len("--") + 1, len(spelling) + 1):
                owners.setdefault(spelling[:length], []).append(name)
    whole = {spelling for name, declared in flags.items() for spelling in spellings(name, declared)}
    kept: dict[str, list[str]] = {}
    for prefix, names in owners.items():
        if len(names) > 1 and prefix not in whole:
            oldest, second, *_ = sorted(names, key=lambda name: flags[name].release)
            if flags[oldest].release < flags[second].release:
                kept.setdefault(oldest, []).append(prefix)
    return kept


def build_parser(kind: type[Parser] = Parser) -> Parser:
    parser = kind(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, declared in vars(Options).items():
        if isinstance(declared, Heading):
            group = parser.add_argument_group(declared)
        elif isinstance(declared, Flag):
            settings = declared.argparse_settings()
            group.add_argument(*spellings(name, declared), help=declared.help_with_default(), **settings)
    opposites = {}
    for name, opposite in negations().items():
        off = FLAGS[name].default
        hidden = {"dest": name, "const": off, "default": off, "help": argparse.SUPPRESS}
        parser.add_argument(flag_name(opposite), action="store_const", **hidden)
        opposites[opposite] = Flag(
            False, "", Affects.NOTHING, release=max(FLAGS[name].release, FLAGS["config"].release)
        )
    for name, abbreviations in kept_abbreviations(FLAGS | opposites).items():
        if name in FLAGS:
            parser.add_argument(*abbreviations, dest=name, help=argparse.SUPPRESS, **FLAGS[name].argparse_settings())
    return parser


def with_implied(given: Json) -> Json:
    """--keep-attention-blocks turns on --keep-attention, unless that is given as off."""
    return {"keep_attention": True} | given if given.get("keep_attention_blocks") else given


def given_flags(parser: Parser, argv: Sequence[str] | None) -> Json:
    """Those that the command line gives, even as their defaults."""
    absent = object()
    parsed = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(FLAGS, absent)))
    return with_implied({name: value for name, value in vars(parsed).items() if value is not absent})


def parse_flags(argv: Sequence[str] | None) -> Options:
    """The command line, over what --fast stands for, over the flags of --config."""
    parser = build_parser(RaisingParser)
    given = given_flags(parser, argv)
    config = read_config_file(given) if "config" in given else None
    parser.set_defaults(**flags_of_file(config))
    if given.get("fast"):
        parser.set_defaults(**fast_defaults(given.get("kernels", "stock").lower()))
        if given.get("keep_attention"):  # No compiler takes it.
            parser.set_defaults(jit_backend="eager")
    options = Options(**vars(parser.parse_args(argv)) | {"config": config})
    options.keep_attention = given.get("keep_attention", options.keep_attention)
    if not options.keep_attention:
        options.keep_attention_blocks = None
    return options


def fast_defaults(kernels: str) -> Json:
    """What --fast stands for until `choose_fast` has seen the machine and the model."""
    if kernels not in KERNEL_ADDONS:
        return FAST_RECIPE
    return {"jit_backend": "eager" if kernels == "fused" else "inductor", "loss": "stock"}  # They bring their own loss.


def normalise(options: Options) -> None:
    """Give each choice one spelling, and fill in the ranks and the strategy."""
    if options.jit_backend == "torchjit":
        options.jit_backend = "inductor"
    for name in ("attn_implementation", "kernels"):
        value = getattr(options, name)
        if re.fullmatch(r"\w+", value) and not value.islower():  # A hub id or an import path keeps its case.
            setattr(options, name, value.lower())
    if options.report_to:
        options.report_to = list(dict.fromkeys(map(str.lower, options.report_to)))
    options.devices = options.devices or launched_ranks() or 1
    if options.strategy == "auto" and (options.devices > 1 or sharding_flags(options)):
        options.strategy = "fsdp2"


def read_options(argv: Sequence[str] | None = None) -> Options:
    """Parse the flags. Raises UsageError for what is wrong on any machine."""
    options = parse_flags(argv)
    normalise(options)
    with naming_the_file(options.config):
        validate(options)
    return options


def parse_options(argv: Sequence[str] | None = None) -> Options:
    """The same for a command line, where bad flags end the program."""
    with exiting_on_usage_errors():
        options = read_options(argv)
        require_supported_system()
    return options


def changed_options(options: Options) -> Json:
    defaults = default_options() | {"devices": 1, "adapter_dtype": usual_adapter_dtype(options.dtype)}
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def repeat_command(options: Options, per_node: int | None = None) -> str:
    """The command for this run. --fast is spelled out, so that a change of recipe does not change the run."""
    changed = {name: value for name, value in changed_options(options).items() if FLAGS[name].in_command}
    per_node = per_node or ranks_here(options)
    starter = "python"
    if per_node != options.devices:
        starter = f"torchrun --nnodes={options.devices // per_node} --nproc_per_node={per_node}"
        starter += " --rdzv-backend=c10d --rdzv-endpoint=$HEAD_NODE"
    return f"{starter} benchmark_peft.py {shlex.join(as_flags(changed))}"


def recipe_flags(options: Options) -> list[str]:
    """The flags that --fast chooses or goes by, with their values in these options."""
    values = {name: getattr(options, name) for name in (*FAST_CHOICES, *FAST_EXTRAS, "no_hopper_matmuls")}
    return as_flags({name: value for name, value in values.items() if value})
