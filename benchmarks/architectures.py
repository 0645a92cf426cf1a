"""Try every causal-LM architecture that transformers registers, at a small size, on a CPU.

  python -m benchmarks.architectures > architectures.jsonl
  python -m benchmarks.architectures mixtral mamba openai/gpt-oss-20b

Each way of running must give the loss and gradients of from_pretrained + peft, or be refused. The exit status is 1 if
any gave other values, or if a built-in shape cannot be built at its full size.
"""

import contextlib
import gc
import json
import math
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from loguru import logger
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from peftbench.core.check.bounds import tensor_errors
from peftbench.core.check.outcomes import Outcome
from peftbench.core.check.verdict import run_check
from peftbench.core.command_line import parse_options
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError, first_line
from peftbench.core.flags import Json
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.model.flops import Flops
from peftbench.core.model.shapes import built_in_shapes
from peftbench.core.model.structure import base_name, base_of, delta_rule_layers
from peftbench.core.output import stdout_to_stderr
from peftbench.core.parallel.shards import unsharded
from peftbench.core.parallel.world import join_world
from peftbench.core.prepare import prepare_job
from peftbench.core.resolve import resolve_options
from peftbench.core.row_probes import probe_rows
from peftbench.core.steps import forward_backward
from peftbench.core.text import check_text
from peftbench.core.trainer import Trainer, build_trainer, require_gradients
from peftbench.core.warmup import compile_ahead

from .small_configs import small_config

WAYS = {
    "loaded": "--load-weights",
    "random": "",
    "fsdp2": "--load-weights --strategy fsdp2",
    "chunked": "--load-weights --loss chunked",
    "packed": "--load-weights --packing",
    "qlora": "--load-weights --method qlora --check",
    "flops": "--load-weights --forward-only --attn-implementation eager --lora-targets dense-linear",
}
FULL_SIZE = "full size"  # The one way in which a built-in shape is tried.
LENGTHS = (24, 7, 16, 11)
LARGEST = 10**8


def write_model(model_type: str, folder: Path) -> None:
    config = small_config(model_type)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > LARGEST:
        raise MemoryError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    ids = torch.randint(3, 256, (2, max(LENGTHS)))
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    model.save_pretrained(folder)
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:  # It is the text part of `config`.
        config.save_pretrained(folder)
    rows = [{"input_ids": torch.randint(3, 256, (length,)).tolist()} for length in LENGTHS]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


def stock_step(folder: Path, trainer: Trainer, adapters: Json, documents: list[Any]) -> tuple[float, Json]:
    """One document at a time, with no padding, and with next-token loss worked out here from the logits."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model = peft.get_peft_model(base, trainer.model.peft_config["default"]).train()
    model.load_state_dict(adapters, strict=False)
    total = 0.0
    targets = sum(len(document) - 1 for document in documents)
    for document in documents:
        ids = torch.tensor(document, dtype=torch.long)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        loss = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum") / targets
        loss.backward()
        total += loss.item()
    return total, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def compare_flops(model: Any, flops: Flops | str) -> str:
    """Against torch's counter, which sees eager attention work out the whole square of scores.

    The delta rule's products with its state are left out on both sides, since transformers pads them to a chunk.
    """
    if isinstance(flops, str):
        return f"unknown: {flops}"
    base_of(model).set_experts_implementation("eager")
    length = 8
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(input_ids=torch.arange(3, 3 + length)[None], use_cache=False)
    linear = delta_rule_layers(model)
    paths = tuple(f".{base_name(path)}" for path, module in model.named_modules() if module in linear)
    by_module = counter.get_flop_counts()
    chunked = sum(by_module[path].get(torch.ops.aten.bmm, 0) for path in by_module if path.endswith(paths))
    ratio = length * (flops.matmuls + 2 * sum(flops.layer_costs()) * length) / (counter.get_total_flops() - chunked)
    return "ok" if abs(ratio - 1) < 0.01 else f"WRONG: {ratio:.3f} of torch's count"


def run_way(folder: Path, flags: str) -> str:
    job = f"--device cpu --model {folder} --dataset {folder}/rows.jsonl --seq-length 32 --mbs 4 --lora-rank 4 {flags}"
    options = resolve_options(parse_options(job.split()))
    world = join_world(options)
    report = new_report(options)
    with contextlib.ExitStack() as stack:
        if world.store is not None:
            stack.callback(dist.destroy_process_group)
        prepared = prepare_job(options, world, report)
        plan = prepared.plan
        data = prepared.data
        if options.forward_only:
            return compare_flops(build_trainer(plan, world).model, prepared.flops)
        if options.check:
            check = run_check(plan, data, world, report)
            return "ok" if check["passed"] else f"WRONG: {check_text(check)}"
        trainer = build_trainer(plan, world, nonzero_adapters=True)
        compile_ahead(trainer, data, world)
        probe_rows(trainer, data, world, report)
        adapters = {name: unsharded(weight).detach() for name, weight in trainer.trainable().items()}
        loss = forward_backward(trainer, next(data.step(0, world)), True, options).item()
        require_gradients(trainer)
        trainable: Json = trainer.trainable()
        ours = Outcome(loss, {name: unsharded(weight.grad) for name, weight in trainable.items()})
    if not options.load_weights:
        finite = math.isfinite(loss) and all(gradient.isfinite().all() for gradient in ours.tensors.values())
        return "ok" if finite else "WRONG: not finite"
    documents = [data.tokens(document) for row in data.rows(0) for document in data.members(row)]
    wanted = Outcome(*stock_step(folder, trainer, adapters, documents))
    loss_error = abs(loss / wanted.loss - 1)
    gradient_error = max(tensor_errors(ours, wanted).values())
    if loss_error < 1e-5 and gradient_error < 1e-3:
        return "ok"
    return f"WRONG: loss error {loss_error:.1e}, gradient {gradient_error:.1e}"


def attempt(folder: Path, flags: str) -> str:
    try:
        return run_way(folder, flags)
    except InputError as error:
        if "--attn-implementation" in str(error) and "eager" in str(error) and "eager" not in flags:
            again = attempt(folder, f"{flags} --attn-implementation eager")
            return "ok with eager attention" if again == "ok" else again
        return f"refused: {error}".replace(str(folder), "it")
    except Exception as error:
        return f"failed: {type(error).__name__}: {first_line(error)}"


def try_architecture(model_type: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name, stdout_to_stderr():
        folder = Path(name)
        verdicts = {"model_type": model_type}
        try:
            write_model(model_type, folder)
        except Exception as error:
            return verdicts | {"loaded": f"untried: {type(error).__name__}: {first_line(error)}"}
        for way, flags in WAYS.items():
            verdicts[way] = attempt(folder, flags)
            if not verdicts["loaded"].startswith("ok"):
                break
    return verdicts


def try_shape(name: str) -> dict[str, str]:
    """A built-in shape at its full size on the meta device, where nothing is lost by shrinking."""
    try:
        options = resolve_options(parse_options(["--device=cpu", f"--model={name}"]))
        flops = draw_blueprint(options, new_report(options)).flops
        verdict = f"unknown: {flops}" if isinstance(flops, str) else "ok"
    except Exception as error:
        verdict = f"WRONG: {type(error).__name__}: {first_line(error)}"
    return {"shape": name, FULL_SIZE: verdict}


def main() -> int:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logger.remove()
    gc.collect = lambda generation=2: 0  # Collecting garbage would take longer than the models do.
    counts: dict[str, Counter[str]] = {way: Counter() for way in (*WAYS, FULL_SIZE)}
    shapes = built_in_shapes()
    for name in sys.argv[1:] or [*shapes, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
        verdicts = try_shape(name) if name in shapes else try_architecture(name)
        print(json.dumps(verdicts), flush=True)
        for way in counts.keys() & verdicts.keys():
            counts[way][verdicts[way].partition(":")[0]] += 1
    for way, outcomes in counts.items():
        print(way, dict(outcomes), file=sys.stderr)
    return int(any(outcomes["WRONG"] for outcomes in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
