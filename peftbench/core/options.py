"""Every flag of a run, declared once."""

from __future__ import annotations

import argparse
from typing import Any

from .flags import ANY_VALUE, Affects, Flag, Heading, Json, NotGiven, as_it_is, declare, name_list, number

FAST_RECIPE = {"jit_backend": "inductor", "loss": "chunked"}  # Where the fused kernels do not suit.
FUSED_RECIPE = {"jit_backend": "eager", "loss": "stock", "kernels": "fused"}
FAST_CHOICES = (*FUSED_RECIPE, "cuda_graphs")  # What --fast may set.
# What it may add to the fused kernels, where memory is spare.
FAST_EXTRAS = ("keep_attention", "keep_attention_blocks", "keep_gathered")
LONG_ROW = 8192  # Tokens. From there on, attention is worth keeping under a checkpoint.
LONG_ROW_IN_A_GRAPH = 4096  # The same under a CUDA graph, where keeping it costs the host nothing.
FAST_OVERRIDES = (*FUSED_RECIPE, "compile_scope")  # Giving one of these, even its default, changes what --fast does.
KERNEL_ADDONS = ("fused", "liger")
FSDP2_OPTIONS = ("shard_size", "no_reshard_after_forward", "keep_gathered", "cpu_offload", "simulate_world_size")
UNSHARDED: Json = {"shard_size": None, "no_reshard_after_forward": False, "keep_gathered": None, "cpu_offload": False}

COUNT = number(int, 1)
DTYPES = ("auto", "bfloat16", "float32")
SCHEDULES_TO_AN_END = ("linear", "cosine", "cosine_with_restarts", "polynomial")  # They depend on --max-steps.
SCHEDULERS = ("constant", "constant_with_warmup", *SCHEDULES_TO_AN_END, "inverse_sqrt")
POLYNOMIAL_END = 1e-7  # The learning rate at which transformers ends that schedule.
EIGHT_BIT_OPTIMIZERS = ("adamw_8bit", "paged_adamw_8bit")


def count_or_auto(text: str) -> int | str:
    return "auto" if text.lower() == "auto" else number(int, 0)(text)


class Options(argparse.Namespace):
    """The flags. `model` and `devices` are None only until the options are resolved."""

    # fmt: off
    _job = Heading("job")
    config: str | None = declare(
        None, "take the flags from a peft, TRL, Axolotl or LlamaFactory file; flags that you give win",
        Affects.NOTHING, metavar="FILE", per_node=True, in_command=False, release=2)

    _model = Heading("model")
    model: str = declare(
        None, "hub id, folder or config.json (default: meta-llama/Llama-3.2-1B; on a CPU, tiny)",
        Affects.SHAPE | Affects.MODEL | Affects.WORK, per_node=True, in_peers=True)
    load_weights: bool = declare(
        False, "read the checkpoint; otherwise the weights are random and none are downloaded",
        Affects.MODEL, in_peers=True)
    fixed_num_hidden_layers: int | None = declare(
        None, "use this many layers",
        Affects.SHAPE | Affects.MODEL | Affects.WORK, COUNT, "N", in_peers=True)
    attn_implementation: str = declare(
        NotGiven("sdpa"), "any that transformers accepts; if not given, a model with no SDPA gets the best that it has",
        Affects.MODEL, as_it_is, "NAME")
    trust_remote_code: bool = declare(
        False, "allow code from the model's repository to run",
        Affects.MODEL)
    routing_skew: float | None = declare(
        None, "make random routers give their busiest expert about X times the mean number of tokens",
        Affects.MODEL | Affects.WORK, number(float, 1), "X", in_peers=True, release=2,
        addons={ANY_VALUE: "routing_skew"})
    dtype: str = declare(
        "auto", "auto is bfloat16 on an Ampere or later GPU, and otherwise float32; float16 scales the loss",
        Affects.MODEL | Affects.UPDATE, (*DTYPES, "float16"), in_peers=True, addons={"float16": "update"})
    autocast: bool = declare(
        False, "run a bfloat16 model under autocast, as trainers do, so float32 adapters multiply in bfloat16",
        Affects.UPDATE, release=2, in_graphs=False)

    _training = Heading("training")
    method: str = declare(
        "lora", "train adapters, adapters on 4-bit weights, or every weight",
        Affects.MODEL | Affects.WORK, ("lora", "qlora", "full"), addons={"qlora": "quantise"}, in_peers=True)
    lora_rank: int = declare(
        16, "rank of each adapter",
        Affects.WORK, COUNT, "N", in_peers=True)
    lora_alpha: float = declare(
        32, "adapters are scaled by alpha / rank",
        Affects.STEPS, number(float, 1e-6), "X", in_peers=True)
    lora_dropout: float = declare(
        0, "dropout on the adapters' input",
        Affects.MODEL | Affects.UPDATE, number(float, 0, 1), "P", in_peers=True)
    lora_targets: list[str] = declare(
        "all-linear", "names such as q_proj,v_proj; also experts, and dense-linear for all but experts and routers",
        Affects.MODEL | Affects.WORK, name_list, "NAMES", in_peers=True)
    use_dora: bool = declare(
        False, "adapters also train the magnitude of each weight's rows",
        Affects.MODEL | Affects.WORK, release=2, addons={True: "adapters"})
    use_rslora: bool = declare(
        False, "adapters are scaled by alpha / sqrt(rank)",
        Affects.UPDATE, release=2)
    modules_to_save: list[str] | None = declare(
        None, "modules to train whole beside the adapters, such as lm_head,embed_tokens",
        Affects.MODEL | Affects.WORK, name_list, "NAMES", release=2, addons={ANY_VALUE: "adapters"})
    adapter_dtype: str = declare(
        "auto", "auto follows --dtype, and is float32 with float16",
        Affects.UPDATE, DTYPES)
    lr: float = declare(
        1e-5, "learning rate of AdamW; with a schedule, its peak",
        Affects.UPDATE, number(float, 0), "X", in_peers=True)
    lr_scheduler: str = declare(
        "constant", "how the learning rate changes until --max-steps, by transformers' name",
        Affects.UPDATE, SCHEDULERS, release=2, addons=dict.fromkeys(SCHEDULERS[1:], "update"))
    warmup_steps: int = declare(
        0, "steps over which the learning rate rises from zero, with any schedule but constant",
        Affects.UPDATE, number(int, 0), "N", release=2)
    optim: str = declare(
        "adamw", "adamw is torch's fused one, and the 8-bit ones are bitsandbytes'",
        Affects.UPDATE, ("adamw", *EIGHT_BIT_OPTIMIZERS), release=2,
        addons=dict.fromkeys(EIGHT_BIT_OPTIMIZERS, "adam_8bit"))
    weight_decay: float = declare(
        0.01, "of AdamW, on every trainable tensor",
        Affects.UPDATE, number(float, 0), "X", release=2)
    max_grad_norm: float | None = declare(
        None, "clip the norm of all gradients together to this (default, or 0: no clipping)",
        Affects.UPDATE, number(float, 0), "X", release=2, addons={ANY_VALUE: "update"})
    seed: int = declare(
        0, "decides the random weights and tokens",
        Affects.STEPS, number(int, 0, 2**63), "N", in_peers=True)
    forward_only: bool = declare(
        False, "no backward pass and no optimizer",
        Affects.WORK)

    _batches = Heading("batches")
    mbs: int = declare(
        1, "rows in a micro-batch, on each rank",
        Affects.STEPS, COUNT, "N", in_peers=True)
    seq_length: int = declare(
        128, "tokens in a row",
        Affects.MODEL | Affects.DATA | Affects.WORK, number(int, 2), "N", in_peers=True)
    grad_acc_steps: int = declare(
        1, "micro-batches in a step",
        Affects.STEPS, COUNT, "N")
    var_seq_length: bool = declare(
        False, "micro-batches vary in length, up to --seq-length",
        Affects.DATA)
    packing: bool = declare(
        False, "fill each row with documents that cannot see each other",
        Affects.MODEL | Affects.DATA, in_peers=True)
    dataset: str | None = declare(
        None, "file, folder, glob or hub data set (default: random tokens)",
        Affects.DATA | Affects.WORK, metavar="SOURCE", per_node=True)
    dataset_column: str | None = declare(
        None, "such as text, or question,answer (default: the one that fits)",
        Affects.DATA | Affects.WORK, metavar="NAME")
    dataset_config: str | None = declare(
        None, "subset of a hub data set",
        Affects.DATA | Affects.WORK, metavar="NAME", release=2)
    dataset_split: str = declare(
        "train", "split of a hub data set or a folder",
        Affects.DATA | Affects.WORK, metavar="NAME")
    assistant_only: bool = declare(
        False, "in a chat, only the assistant's turns are targets",
        Affects.DATA, release=2)
    tokenizer: str | None = declare(
        None, "hub id or folder (default: the model's, else gpt2's)",
        Affects.DATA | Affects.WORK, metavar="SOURCE", per_node=True)

    _speed = Heading("speed and memory")
    fast: bool = declare(
        False, "the best known recipe for this model and device, which may use spare memory; flags that you give win",
        Affects.STEPS, in_command=False, in_graphs=False)
    jit_backend: str = declare(
        "eager", "torchjit is another name for inductor",
        Affects.STEPS, ("eager", "inductor", "torchjit", "thunder", "thunder+jit"), alias="--compile")
    compile_scope: str = declare(
        "block", "compile each block, or the whole model",
        Affects.STEPS, ("block", "model"))
    thunder_executors: list[str] | None = declare(
        None, "such as cudnn,nvfuser (default: sdpa,torchcompile)",
        Affects.STEPS, name_list, "NAMES")
    kernels: str = declare(
        "stock", "stock, fused, liger, or package.module:function to change the model",
        Affects.STEPS, metavar="NAME", addons={name: name for name in KERNEL_ADDONS})
    loss: str = declare(
        "stock", "chunked never holds all the logits",
        Affects.STEPS, ("stock", "chunked"))
    sdpa_backend: str = declare(
        "auto", "the attention kernel",
        Affects.STEPS, ("auto", "flash", "cudnn", "efficient", "math"))
    no_hopper_matmuls: bool = declare(
        False, "leave the fused kernels' frozen matmuls to cuBLAS on Hopper too",
        Affects.STEPS, release=2, in_graphs=False)
    cuda_graphs: bool = declare(
        False, "replay each step as one graph, for steps that are bound by launches",
        Affects.STEPS, addons={True: "cuda_graph"}, in_graphs=False)
    fp8: bool = declare(
        False, "keep and multiply the blocks' frozen weights in FP8; --check gives the error",
        Affects.MODEL | Affects.UPDATE, addons={True: "fp8"}, in_graphs=False)
    gradient_checkpointing: bool = declare(
        False, "recompute each block in the backward pass",
        Affects.STEPS, in_peers=True)
    checkpoint_blocks: int | None = declare(
        None, "with --gradient-checkpointing, recompute only the first N blocks (default: all)",
        Affects.STEPS, COUNT, "N", release=2)
    keep_attention: bool = declare(
        False, "keep attention's output under checkpointing, with no compiler; --no-keep-attention overrules --fast",
        Affects.STEPS, release=2, addons={True: "keep_attention"}, in_graphs=False)
    keep_attention_blocks: int | None = declare(
        None, "as --keep-attention, in only the last N of the checkpointed blocks",
        Affects.STEPS, COUNT, "N", release=2, in_graphs=False)
    activation_offload: bool = declare(
        False, "keep what the blocks save for the backward pass in host memory",
        Affects.STEPS, addons={True: "activation_offload"})

    _devices = Heading("devices")
    device: str = declare(
        "auto", "auto is cuda where there is a GPU",
        Affects.STEPS, ("auto", "cuda", "cpu"), in_peers=True)
    devices: int = declare(
        None, "number of ranks; starts torchrun if need be (default: the launcher's, else 1)",
        Affects.LAYOUT, COUNT, "N")
    strategy: str = declare(
        "auto", "auto is plain on one rank and fsdp2 on more",
        Affects.LAYOUT, ("auto", "ddp", "fsdp2"))
    reduce_dtype: str = declare(
        "float32", "in which the ranks sum their gradients",
        Affects.LAYOUT, ("float32", "bfloat16"))
    stall_timeout: int = declare(
        600, "end the run when ranks wait this long",
        Affects.NOTHING, number(int, 1, 10**6), "SECONDS", per_node=True)

    _fsdp2 = Heading("FSDP2")
    shard_size: int | None = declare(
        None, "shard within groups of N ranks, and replicate across them (default: all)",
        Affects.LAYOUT, COUNT, "N")
    no_reshard_after_forward: bool = declare(
        False, "keep gathered weights; a frozen base is gathered only once",
        Affects.LAYOUT)
    keep_gathered: int | str | None = declare(
        None, "keep the frozen weights of N blocks whole on every rank; auto keeps as many as the memory holds",
        Affects.LAYOUT, count_or_auto, "N", release=2)
    cpu_offload: bool = declare(
        False, "keep shards, gradients and the optimizer in host memory",
        Affects.LAYOUT)
    prefetch: int = declare(
        1, "blocks to gather ahead; 0 leaves it to torch",
        Affects.LAYOUT, number(int, 0), "N")
    simulate_world_size: int | None = declare(
        None, "run one rank of N on one device, with no communication",
        Affects.LAYOUT, number(int, 2, 2**16), "N")

    _saving = Heading("saving")
    save_dir: str | None = declare(
        None, "write step-N/ there at the end, outside the timing",
        Affects.NOTHING, metavar="DIR", in_command=False, in_graphs=False)
    save_every: int | None = declare(
        None, "and after every N steps",
        Affects.NOTHING, COUNT, "N", in_command=False)
    resume: str | None = declare(
        None, "go on from the newest complete step there, up to --max-steps",
        Affects.STEPS, metavar="DIR", in_graphs=False)

    _measurement = Heading("measurement")
    max_steps: int = declare(
        100, "optimizer steps in all",
        Affects.STEPS, COUNT, "N", in_peers=True)
    skip_iters: int = declare(
        2, "how many of them are warm-up",
        Affects.STEPS, number(int, 0), "N", in_peers=True)
    check: bool = declare(
        False, "first compare loss and gradients with stock eager in float32",
        Affects.NOTHING, in_graphs=False)
    profile: str | None = declare(
        None, "trace a few more steps after the timed ones, and say where their time goes",
        Affects.NOTHING, metavar="DIR", in_command=False, in_graphs=False)
    nvtx: bool = declare(
        False, "mark steps and phases for Nsight, and make the timed steps its capture range",
        Affects.STEPS, in_graphs=False)
    output: str | None = declare(
        None, "write the result as JSON; - is standard output",
        Affects.NOTHING, metavar="FILE", per_node=True, in_command=False)
    report_to: list[str] | None = declare(
        None, "tensorboard, wandb or both, after the last step",
        Affects.NOTHING, name_list, "NAMES", per_node=True, in_graphs=False)
    verbose: bool = declare(
        False, "debug logs, and a traceback with every error",
        Affects.NOTHING, per_node=True, in_command=False)

    _cost = Heading("time and cost")
    price: float | None = declare(
        None, "of one GPU for an hour, in any currency; adds the cost of tokens, and of an epoch of --dataset",
        Affects.NOTHING, number(float, 1e-9), "X", per_node=True, in_graphs=False, release=2)
    epochs: float | None = declare(
        None, "also give the hours and cost of this many passes over --dataset; the run still ends at --max-steps",
        Affects.NOTHING, number(float, 1e-9), "N", per_node=True, in_graphs=False, release=2)
    peak_tflops: float | None = declare(
        None, "one device's dense TFLOP/s in --dtype, for MFU (default: its datasheet's, if that is known)",
        Affects.NOTHING, number(float, 1e-9), "X", per_node=True, in_graphs=False, release=2)
    # fmt: on


FLAGS = {name: declared for name, declared in vars(Options).items() if isinstance(declared, Flag)}


def flags_affecting(part: Affects) -> tuple[str, ...]:
    """Their names. With `Affects.NOTHING`, those of the flags that affect nothing."""
    return tuple(name for name, declared in FLAGS.items() if declared.affects & part or declared.affects == part)


def default_options() -> Json:
    return {name: getattr(Options, name) for name in FLAGS}


def altered(options: Options, **changes: Any) -> Options:
    return Options(**vars(options) | changes)
