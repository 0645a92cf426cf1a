"""--load-weights: finds each of the model's tensors in a checkpoint's files, and reads only what is asked for."""

from __future__ import annotations

import copy
import functools
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from ..compat.conversions import StoredTensors, TensorSource, follow_conversions
from ..compat.transformers import find_model_file
from ..errors import InputError, explain_source_error, first_line
from ..options import Options
from .config import model_home
from .structure import base_of

WEIGHT_FILES = (
    "model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin",
)  # fmt: skip


def read_pickled(file: str) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # A cut-off pickle can fail in any way.
        cause = "holds more than tensors" if "GLOBAL" in str(error) else f"is damaged ({first_line(error)})"
        raise InputError(f"{file} {cause}. Fetch it again, or convert it to safetensors.") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{file} is not a plain state dict. Save the model with save_pretrained.")
    return tensors


def weight_files(home: str) -> list[str]:
    """The paths of the checkpoint's files, which are downloaded if need be."""
    for name in WEIGHT_FILES:
        path = find_model_file(home, name)
        if path and name.endswith(".index.json"):
            shards = set(json.loads(Path(path).read_text())["weight_map"].values())
            return [str(transformers.utils.cached_file(home, shard)) for shard in sorted(shards)]
        if path:
            return [path]
    raise InputError(f"Cannot read safetensors or .bin weights: {home} has none. Drop --load-weights.")


def shapes_in(file: str) -> dict[str, Sequence[int]]:
    if not file.endswith(".safetensors"):
        return {key: tensor.shape for key, tensor in read_pickled(file).items()}
    with safetensors.safe_open(file, "pt") as reader:
        return {key: reader.get_slice(key).get_shape() for key in reader.keys()}  # noqa: SIM118


def list_stored(options: Options) -> StoredTensors:
    """Each key of the checkpoint. No values are read."""
    stored: StoredTensors = {}
    try:
        for file in weight_files(model_home(options)):
            stored |= {key: (file, torch.empty(shape, device="meta")) for key, shape in shapes_in(file).items()}
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        cause = explain_source_error(error)
        raise InputError(f"Cannot read safetensors or .bin weights of {options.model}: {cause}") from error
    return stored


def stored_weights(found: dict[str, TensorSource]) -> Iterator[tuple[str, Any]]:
    """Lazy slices, unless converted. Safetensors are mapped anew for each, so that the pages read do not pile up."""
    pickled = functools.lru_cache(1)(read_pickled)

    def read(file: str, key: str) -> Any:
        if file.endswith(".safetensors"):
            return safetensors.safe_open(file, "pt").get_slice(key)
        return pickled(file)[key]

    return ((name, source(read)) for name, source in found.items())


def require_equal(tied: dict[str, TensorSource]) -> None:
    first, *others = (whole[...] for _, whole in stored_weights(tied))
    if not all(torch.equal(first, other) for other in others):
        raise InputError(
            f"The config ties {' and '.join(tied)}, but they differ in the checkpoint. "
            "Set tie_word_embeddings to false in its config.json."
        )


def find_checkpoint(model: Any, options: Options) -> dict[str, TensorSource]:
    """A source for each tensor that the model saves. A tied one goes by its first name."""
    if getattr(model.config, "quantization_config", None):
        raise InputError(f"{options.model} is quantised. --load-weights needs a checkpoint in a float format.")
    with torch.device("meta"):
        plain = type(base_of(model))(copy.deepcopy(model.config))
    offered = follow_conversions(plain, list_stored(options))
    names_of: dict[Tensor, list[str]] = {}
    for name, tensor in plain.state_dict(keep_vars=True).items():
        names_of.setdefault(tensor, []).append(name)
    found = {}
    for tensor, names in names_of.items():
        present = [name for name in names if name in offered]
        if not present:
            raise InputError(
                f"The checkpoint has no {names[0]}. It is incomplete, or has fewer layers than this run. "
                "Without --load-weights, the weights are random."
            )
        source, meta = offered[present[0]]
        if meta.shape != tensor.shape:
            raise InputError(
                f"The model needs {names[0]} {list(tensor.shape)}, and the checkpoint has {list(meta.shape)}. "
                "Check the config, or drop --load-weights."
            )
        if len(present) > 1:
            require_equal({name: offered[name][0] for name in present})
        found[names[0]] = source
    return found
