"""Weights."""

from __future__ import annotations

import copy
import functools
import hashlib
import itertools
import json
import math
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import conversion_mapping, core_model_loading

from ..addon_loader import load_addon
from ..errors import InputError, explain_source_error, first_line
from ..options import Json, Options
from ..parallel.sharding import fill, local, own_rows
from .build import construct
from .config import Config, model_home
from .structure import base_name, base_of, find_blocks, idle_modules, is_adapter

Recipe = Callable[[Callable[[str, str], Any]], Any]  # Makes a tensor, given a way to read a key from a file.


@dataclass(frozen=True)
class Plan:
    """Everything that a model is built from."""

    options: Options
    config: Config
    checkpoint: dict[str, Recipe] | None


def seed_for(seed: int, purpose: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {purpose}".encode()).digest()[:7], "big")


def skeleton(config: Config, options: Options) -> Any:
    """A plain copy of the model with only its matrices on the meta device.

    Its buffers and vectors, rotary frequencies among them, are real and as the model's own code leaves them.
    """

    def matrices_to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta")) if parameter.ndim > 1 and not parameter.is_meta else None

    torch.manual_seed(seed_for(options.seed, "skeleton"))
    with nn.modules.module.register_module_parameter_registration_hook(matrices_to_meta):
        return construct(config, options)


def random_weights(plain: Any, seed: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Run the model's own initialiser on a skeleton, a block at a time, and yield whole tensors.

    Every rank draws the same values and keeps its rows, so the weights do not depend on the sharding.
    """
    units = [list(block.modules()) for block in find_blocks(plain)]
    in_blocks = set(itertools.chain(*units))
    rest = [module for module in plain.modules() if module not in in_blocks]
    idle = idle_modules(plain)
    paths = {module: f"{path}." if path else "" for path, module in plain.named_modules()}
    for module in in_blocks:
        module._is_hf_initialized = True  # type: ignore[assignment]
    for index, unit in enumerate([rest, *units]):
        for module in unit:
            module._apply(lambda t: torch.full_like(t, math.nan, device=device) if t.is_meta else t.to(device), False)
        for module in (*unit, *rest):  # A module's initialiser may also reach into the blocks below it.
            module._is_hf_initialized = False
        torch.manual_seed(seed_for(seed, f"unit {index}"))
        plain.initialize_weights()
        for module in unit:
            for name, tensor in module.named_parameters(recurse=False):
                if module in idle:
                    tensor.nan_to_num_()
                elif tensor.isnan().any():
                    raise InputError(
                        f"This model's initialiser leaves {paths[module]}{name} unset. Use --load-weights."
                    )
                yield paths[module] + name, tensor
            module._apply(lambda t: t.to("meta") if isinstance(t, nn.Parameter) else t, False)


def read_pickled(file: str) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # A cut-off pickle can fail in any way.
        cause = "holds more than tensors" if "GLOBAL" in str(error) else f"is damaged ({first_line(error)})"
        raise InputError(f"{file} {cause}. Fetch it again, or convert it to safetensors.") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{file} is not a plain state dict. Save the model with save_pretrained.")
    return tensors


def list_stored(options: Options) -> dict[str, tuple[str, Tensor]]:
    """Each key of the checkpoint, with its file and a meta tensor of its shape. No values are read."""
    home, stored = model_home(options), {}
    fetch = functools.partial(transformers.utils.cached_file, home)
    try:
        for name in itertools.product(("model.safetensors", "pytorch_model.bin"), (".index.json", "")):
            if first := fetch("".join(name), _raise_exceptions_for_missing_entries=False):
                break
        else:
            raise InputError(f"Cannot read safetensors or .bin weights: {home} has none. Drop --load-weights.")
        names = set(json.loads(Path(first).read_text())["weight_map"].values()) if name[1] else {name[0]}
        for file in [str(fetch(name)) for name in sorted(names)]:
            if file.endswith(".safetensors"):
                with safetensors.safe_open(file, "pt") as reader:
                    shapes = {key: reader.get_slice(key).get_shape() for key in reader.keys()}  # noqa: SIM118
            else:
                shapes = {key: tensor.shape for key, tensor in read_pickled(file).items()}
            stored.update({key: (file, torch.empty(shape, device="meta")) for key, shape in shapes.items()})
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        cause = explain_source_error(error)
        raise InputError(f"Cannot read safetensors or .bin weights of {options.model}: {cause}") from error
    return stored


def follow_conversions(plain: Any, stored: dict[str, tuple[str, Tensor]]) -> dict[str, tuple[Recipe, Tensor]]:
    """For each of the model's names, its recipe and a meta tensor, by the renamings and mergers of transformers."""
    loading, rules = core_model_loading, conversion_mapping.get_model_conversion_mapping(plain)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted, prefix, sources = plain.state_dict(), plain.base_model_prefix, dict[str, list[tuple[str, Any]]]()
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        name, pattern = (key, None) if name not in wanted and key in wanted else (name, pattern)
        if name in wanted:
            sources.setdefault(name, []).append((key, pattern))

    def convert(name: str, read: Any) -> Json:
        key, pattern = sources[name][0]
        if pattern is None:
            return {name: read(stored[key][0], key)}
        converter = copy.deepcopy(converter_of[pattern])
        for key, pattern in sources[name]:
            converter.add_tensor(name, key, pattern, read(stored[key][0], key)[...])
        made = converter.convert(name, model=plain, config=plain.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    found: Json = {}
    for name in sources:
        try:
            for target, meta in convert(name, lambda _, key: stored[key][1]).items():
                found[target] = (lambda read, name=name, target=target: convert(name, read)[target], meta)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise InputError(
                f"The checkpoint's parts of {name} are missing or misshapen ({first_line(error)}). Fetch it again."
            ) from error
    return found


def find_checkpoint(model: Any, options: Options) -> dict[str, Recipe]:
    """A recipe for each tensor that the model saves."""
    if getattr(model.config, "quantization_config", None):
        raise InputError(f"{options.model} is quantised. --load-weights needs a checkpoint in a float format.")
    with torch.device("meta"):
        plain = type(base_of(model))(copy.deepcopy(model.config))
    offered, aliases, found = follow_conversions(plain, list_stored(options)), dict[Tensor, list[str]](), {}
    for name, tensor in plain.state_dict(keep_vars=True).items():
        aliases.setdefault(tensor, []).append(name)
    for tensor, tied in aliases.items():
        if not (recipes := {name: offered[name][0] for name in tied if name in offered}):
            raise InputError(
                f"The checkpoint has no {tied[0]}. It is incomplete, or has fewer layers than this run. "
                "Without --load-weights, the weights are random."
            )
        if (shape := offered[next(iter(recipes))][1].shape) != tensor.shape:
            raise InputError(
                f"The model needs {tied[0]} {list(tensor.shape)}, and the checkpoint has {list(shape)}. "
                "Check the config, or drop --load-weights."
            )
        if len(recipes) > 1:
            one, *others = (whole[...] for _, whole in stored_weights(recipes))
            if not all(torch.equal(one, other) for other in others):
                raise InputError(
                    f"The config ties {' and '.join(recipes)}, but they differ in the checkpoint. "
                    "Set tie_word_embeddings to false in its config.json."
                )
        found[tied[0]] = next(iter(recipes.values()))
    return found


def stored_weights(found: dict[str, Recipe]) -> Iterator[tuple[str, Any]]:
    """Lazy slices, unless converted. Safetensors are mapped anew for each, so that the pages read do not pile up."""
    pickled = functools.lru_cache(1)(read_pickled)

    def read(file: str, key: str) -> Any:
        return safetensors.safe_open(file, "pt").get_slice(key) if file.endswith(".safetensors") else pickled(file)[key]

    return ((name, recipe(read)) for name, recipe in found.items())


def adapter_weight(name: str, like: Tensor, seed: int, nonzero: bool, device: torch.device | None = None) -> Tensor:
    """peft's initial values. `nonzero` also fills the half that starts at zero and hides the other's gradient."""
    whole = torch.zeros(like.shape, device=device or like.device)
    generator = torch.Generator(whole.device).manual_seed(seed_for(seed, name))
    if ".lora_A" in name:
        return nn.init.kaiming_uniform_(whole, a=math.sqrt(5), generator=generator)
    if ".lora_embedding_B" in name:
        return whole.normal_(generator=generator)
    return whole.normal_(std=0.02, generator=generator) if nonzero else whole


@torch.no_grad()
def materialise(model: Any, plan: Plan, device: torch.device, nonzero_adapters: bool) -> None:
    """Give every meta tensor memory and its value. One that nothing fills is an error."""
    options, plain, empty = plan.options, skeleton(plan.config, plan.options), {}
    offloaded = options.cpu_offload and any(isinstance(parameter, DTensor) for parameter in model.parameters())
    for name, parameter in model.named_parameters():
        if parameter.is_meta:  # Swapping keeps the object, and with it any tie.
            home = "cpu" if offloaded else device
            real = nn.Parameter(torch.empty_like(parameter, device=home), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
            if is_adapter(name):
                fill(parameter, adapter_weight(name, parameter, options.seed, nonzero_adapters, device))
            else:
                empty[base_name(name)] = parameter
    buffers, saved = dict(plain.named_buffers(remove_duplicate=False)), {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        path, _, leaf = name.rpartition(".")
        if buffer.is_meta and base_name(name) not in buffers:
            empty[name] = buffer
            continue
        saved[base_name(name)] = (buffers[base_name(name)] if buffer.is_meta else buffer).to(device)
        setattr(model.get_submodule(path), leaf, saved[base_name(name)])
    weights = stored_weights(plan.checkpoint) if plan.checkpoint else random_weights(plain, options.seed, device)
    if options.fp8:
        weights = load_addon("fp8", "--fp8").quantised(weights, set(empty), device)
    four_bit = {f"{base_name(path)}.weight": m for path, m in model.named_modules() if hasattr(m, "to_nf4")}
    for name, whole in weights:
        if layer := four_bit.get(name):
            rows = own_rows(layer.codes) if isinstance(layer.codes, DTensor) else slice(None)
            for leaf, part in layer.to_nf4(whole, rows, device).items():
                local(empty.pop(name.removesuffix("weight") + leaf)).copy_(part)
        elif (target := empty.pop(name, saved.get(name))) is not None:
            fill(target, whole)
    if empty:
        raise InputError(f"Nothing gives {next(iter(empty))} a value. If --kernels adds it, do so in its after_load.")
    if not offloaded:
        model.to(device)  # FSDP2 pads its shards again here, or else in its first pass.
