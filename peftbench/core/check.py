"""Check."""

from __future__ import annotations

import copy
import functools
import math
import re
import statistics
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .addon_loader import load_addon
from .compile import call_checkpointed, compiler_settings
from .data.batches import Batch, Data
from .model.build import meta_model
from .model.config import Config, with_layers
from .model.structure import base_name, find_blocks
from .model.weights import Plan, materialise
from .options import Json, Options, altered
from .parallel.sharding import unsharded
from .parallel.world import World, free_bytes, release_memory
from .result import Report
from .trainer import build_trainer, forward_backward, require_gradients
from .warmup import compile_ahead

FLOAT32_TOLERANCE = 1e-4

NF4_LOSS_TOLERANCE = 0.25  # Against the weights before they were rounded to four bits.

FP8_LEEWAY = 16  # Times the bounds of bfloat16, which has four more bits.

FP8_TOLERANCE = 0.75  # The most that it may come to. A gradient that is missing has an error of 1.

FP8_LAYERS = 2  # That are held to those bounds. Over many, FP8's own rounding grows until it would hide a fault.


@dataclass(frozen=True)
class Outcome:
    """The first step's loss, and its whole gradients or, with no backward pass, the last block's output."""

    loss: float
    tensors: dict[str, Tensor]
    token_losses: Tensor | None = None
    compile_seconds: float = 0.0


def watch_last_block(model: Any, options: Options) -> dict[str, Tensor]:
    """Errors cancel in a mean loss, so a check with no gradients needs something more to compare."""
    seen = {}

    def keep(_block: nn.Module, _inputs: Any, output: Any) -> None:
        seen["the last block's output"] = (output[0] if isinstance(output, tuple) else output).clone()

    if options.forward_only:
        find_blocks(model)[-1].register_forward_hook(keep)
    return seen


def real_tokens(seen: dict[str, Tensor], batch: Batch) -> list[Tensor]:
    """The rows of what `watch_last_block` saw, without their padding."""
    return [row[:count] for output in seen.values() for row, count in zip(output, batch.filled, strict=True)]


def chosen_outcome(plan: Plan, data: Data, world: World) -> Outcome:
    options = plan.options
    with compiler_settings(options):
        trainer = build_trainer(plan, world, nonzero_adapters=True)
        for module in trainer.model.modules() if options.lora_dropout else ():
            if isinstance(module, nn.Dropout):
                vars(module)["forward"] = lambda x: x
        tensors = watch_last_block(trainer.model, options)
        seconds = compile_ahead(trainer, data, world)
        batches, loss, outputs = list(data.step(0, world)), 0.0, []
        for batch in batches:
            loss += forward_backward(trainer, batch, batch is batches[-1], options).item()
            outputs += real_tokens(tensors, batch)
        tensors = {name: torch.cat(outputs) for name in tensors}
    if not options.forward_only:
        require_gradients(trainer)
        found: Json = {name: parameter.grad for name, parameter in trainer.trainable().items()}
        tensors = {name: unsharded(gradient) for name, gradient in found.items()}
    return Outcome(sum(world.gather(loss)), tensors, compile_seconds=max(world.gather(seconds)))


def stock_outcome(plan: Plan, data: Data, world: World, in_float32: bool) -> Outcome:
    """The same from the stock model in eager, unsharded. It recomputes blocks, which changes no value, to fit."""
    release_memory()
    plan = replace(plan, options=altered(plan.options, fp8=False))
    if plan.options.attn_implementation not in ("eager", "sdpa"):  # None is transformers' own choice of those two.
        plan = replace(plan, options=altered(plan.options, attn_implementation=None))
    model, train = meta_model(plan.config, plan.options), not plan.options.forward_only
    materialise(model, plan, world.device, nonzero_adapters=True)
    if plan.options.method == "qlora":
        load_addon("quantise", "--method qlora").round_weights(model)
    if in_float32:
        model.float()
    for block in find_blocks(model):
        block.forward = functools.partial(call_checkpointed, block.forward)
    loss, token_losses, outputs, seen = 0.0, [], [], watch_last_block(model, plan.options)
    for batch in data.step(0, world, unpacked=True):
        with torch.set_grad_enabled(train):
            output = model(input_ids=batch.input_ids, labels=batch.labels, attention_mask=batch.mask, use_cache=False)
        for logits, labels, length in zip(output.logits.detach(), batch.labels, batch.lengths, strict=True):
            token_losses.append(F.cross_entropy(logits[: length - 1].float(), labels[1:length], reduction="none"))
        outputs += real_tokens(seen, batch)
        part = output.loss.float() * batch.share
        del output, logits
        if train:
            part.backward()
        loss += part.item()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    for gradient in gradients.values() if world.size > 1 else ():
        dist.all_reduce(gradient)
    tensors = gradients | {name: torch.cat(outputs) for name in seen}
    return Outcome(sum(world.gather(loss)), tensors, torch.cat(world.gather(torch.cat(token_losses).cpu())))


def tensor_errors(found: Outcome, reference: Outcome) -> dict[str, float]:
    """Relative L2 errors. A gradient that is only rounding noise is measured against 1/1000 of the median one."""
    norms = {name: tensor.float().norm().item() for name, tensor in reference.tensors.items()}
    floor = max(1e-3 * statistics.median(norms.values()), sys.float_info.min)
    errors = {}
    for name, tensor in reference.tensors.items():
        distance = (found.tensors[name].float() - tensor).norm().item() if name in found.tensors else math.inf
        errors[name] = distance / max(norms[name], floor) if math.isfinite(distance) else math.inf
    return errors


def layers_that_fit(plan: Plan, free: int) -> int:
    """How many layers the float32 reference can have, by a generous estimate."""
    model, options, text = meta_model(plan.config, plan.options), plan.options, plan.config.get_text_config()

    def floats(module: nn.Module) -> int:  # The three outcomes each hold a gradient.
        return sum(parameter.numel() * (4 if parameter.requires_grad else 1) for parameter in module.parameters())

    blocks, tokens = [floats(block) for block in find_blocks(model)], options.mbs * options.seq_length
    scores = getattr(text, "num_attention_heads", 0) * options.seq_length
    fixed = floats(model) - sum(blocks) + tokens * (max(4 * text.vocab_size, 4 * scores) + 64 * text.hidden_size)
    fitting = (0.85 * free / 4 - fixed) // (max(blocks) + tokens * text.hidden_size)
    return int(min(max(fitting, 1), text.num_hidden_layers))


def without_dropout(config: Config) -> Config:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if isinstance(value, float) and re.search("drop|jitter", key):
            setattr(text, key, 0.0)
    return config


def bfloat16_bounds(stock: Outcome, reference: Outcome) -> tuple[float, dict[str, float]]:
    """Twice stock's own errors. That of its mean loss can cancel by luck, so the tokens' losses count too."""
    assert stock.token_losses is not None and reference.token_losses is not None
    spread = ((stock.token_losses - reference.token_losses).norm() / reference.token_losses.norm()).item()
    bounds = {name: max(2 * error, FLOAT32_TOLERANCE) for name, error in tensor_errors(stock, reference).items()}
    return max(2 * spread, 2 * abs(stock.loss / reference.loss - 1), FLOAT32_TOLERANCE), bounds


def rounding_errors(plan: Plan, data: Data, world: World, rounded: Outcome) -> Json:
    """What NF4 itself costs. The rest of the check holds the run to a reference that has the same rounded weights."""
    exact = stock_outcome(replace(plan, options=altered(plan.options, method="lora")), data, world, in_float32=True)
    median = statistics.median(tensor_errors(rounded, exact).values())
    return {"loss_error": abs(rounded.loss / exact.loss - 1), "loss_bound": NF4_LOSS_TOLERANCE, "median_error": median}


def fp8_errors(chosen: Outcome, stock: Outcome, layers: int, report: Report) -> Json:
    """What FP8 itself costs, against stock bfloat16."""
    errors = tensor_errors(chosen, stock).values()
    if (median := statistics.median(errors)) > 0.25:
        report.warn(
            "fp8_far_off",
            f"Over {layers} layers, --fp8 puts the median tensor {median:.0%} off. Before you train with it, compare "
            "loss curves with and without it, on the real weights and data.",
        )
    found = {"median_tensor_error": median, "worst_tensor_error": max(errors), "layers": layers}
    return {"loss_error": abs(chosen.loss / stock.loss - 1), **found}


def run_check(plan: Plan, data: Data, world: World, report: Report) -> Json:
    """Compare the chosen path with stock eager in float32, on models of their own that are gone before the timing."""
    start, layers, dropout = time.perf_counter(), layers_that_fit(plan, free_bytes(world)), plan.options.lora_dropout
    options = altered(plan.options, lora_dropout=0.0, grad_acc_steps=min(2, plan.options.grad_acc_steps))
    if layers < (all_layers := plan.config.get_text_config().num_hidden_layers):
        report.warn(
            "check_fewer_layers",
            f"The float32 reference does not fit, so the check covers {layers} of {all_layers} layers. "
            "A smaller --mbs or --seq-length leaves room for more.",
        )
    plan = Plan(options, without_dropout(with_layers(plan.config, layers)), plan.checkpoint)
    data = replace(data, options=options, first_step=0, first_row=0)
    report.enter("the check's reference")  # It comes first, because --kernels may patch transformers' classes.
    deep_config, depth = plan.config, layers
    if options.fp8:
        deep_stock, layers = stock_outcome(plan, data, world, in_float32=False), min(layers, FP8_LAYERS)
        plan = replace(plan, config=with_layers(plan.config, layers))
    reference = stock_outcome(plan, data, world, in_float32=True)
    loss_bound, bounds = FLOAT32_TOLERANCE, dict.fromkeys(reference.tensors, FLOAT32_TOLERANCE)
    if "bfloat16" in (options.dtype, options.adapter_dtype):
        loss_bound, bounds = bfloat16_bounds(stock_outcome(plan, data, world, in_float32=False), reference)
    rounding = rounding_errors(plan, data, world, reference) if options.method == "qlora" else None
    if loose := [name for name, bound in bounds.items() if bound > 0.5]:
        report.warn(
            "check_loose",
            f"Stock bfloat16 is itself over 25% off in {len(loose)} tensor(s), first {base_name(loose[0])}, so the "
            "check says little about them. Check with --dtype float32 too.",
        )
    if options.fp8:
        loss_bound *= FP8_LEEWAY
        bounds = {name: min(FP8_LEEWAY * bound, FP8_TOLERANCE) for name, bound in bounds.items()}
    release_memory()
    report.enter("the check")
    if options.kernels == "fused":  # Dropout chooses their route, so it stays, and `chosen_outcome` makes it idle.
        plan = replace(plan, options=altered(options, lora_dropout=dropout))
    chosen = chosen_outcome(plan, data, world)
    fp8 = None
    if options.fp8:
        release_memory()
        deep = chosen_outcome(replace(plan, config=deep_config), data, world) if depth > layers else chosen
        fp8 = fp8_errors(deep, deep_stock, depth, report)
    torch.compiler.reset()
    errors, loss_error = tensor_errors(chosen, reference), abs(chosen.loss - reference.loss) / abs(reference.loss)
    worst = max(errors, key=lambda name: errors[name] / bounds[name])
    kind = "output" if options.forward_only else "gradient"
    passed = loss_error <= loss_bound < math.inf and all(errors[name] <= bounds[name] < math.inf for name in errors)
    passed = passed and (rounding is None or rounding["loss_error"] <= rounding["loss_bound"])
    check: Json = {"passed": passed, "loss_error": loss_error, "loss_bound": loss_bound, "nf4": rounding, "fp8": fp8}
    check |= dict.fromkeys(["gradient_error", "gradient_bound", "output_error", "output_bound"])
    check |= {f"{kind}_error": errors[worst], f"{kind}_bound": bounds[worst], "worst_tensor": base_name(worst)}
    check |= {"layers": layers, "seconds": time.perf_counter() - start, "compile_seconds": chosen.compile_seconds}
    return min(world.gather(check), key=lambda check: check["passed"])
