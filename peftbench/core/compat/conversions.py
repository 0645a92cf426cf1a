"""From a checkpoint's keys to a model's, by the machinery inside `from_pretrained` of transformers 5.17 to 5.27."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from ..errors import InputError, first_line
from ..flags import Json

ReadTensor = Callable[[str, str], Any]  # From a file and a key to a tensor, or to a lazy slice of one.
TensorSource = Callable[[ReadTensor], Any]  # Makes one of the model's tensors from those that it reads.
StoredTensors = dict[str, tuple[str, Tensor]]  # By key: its file, and a meta tensor of its shape.


class Conversions:
    """The renamings and mergers that transformers has for a model, applied to the keys of one checkpoint."""

    def __init__(self, plain: Any, stored: StoredTensors) -> None:
        self.plain = plain
        self.stored = stored
        rules = conversion_mapping.get_model_conversion_mapping(plain)
        renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
        self.converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self.parts: dict[str, list[tuple[str, Any]]] = {}  # By the model's name: its keys, each with its pattern.
        wanted = plain.state_dict()
        for key in sorted(stored, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(
                key, renamings, converters, plain.base_model_prefix, wanted
            )
            if name in wanted:
                self.parts.setdefault(name, []).append((key, pattern))
            elif key in wanted:
                self.parts.setdefault(key, []).append((key, None))

    def convert(self, name: str, read: ReadTensor) -> Json:
        """The tensor of that name, and any others that are made along with it."""
        key, pattern = self.parts[name][0]
        if pattern is None:
            return {name: read(self.stored[key][0], key)}
        converter = copy.deepcopy(self.converters[pattern])
        for key, pattern in self.parts[name]:
            converter.add_tensor(name, key, pattern, read(self.stored[key][0], key)[...])
        made = converter.convert(name, model=self.plain, config=self.plain.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    def source(self, name: str, target: str) -> TensorSource:
        return lambda read: self.convert(name, read)[target]


def follow_conversions(plain: Any, stored: StoredTensors) -> dict[str, tuple[TensorSource, Tensor]]:
    """For each of the model's names, its source and a meta tensor of the shape that it will have."""
    conversions = Conversions(plain, stored)
    found: dict[str, tuple[TensorSource, Tensor]] = {}
    for name in conversions.parts:
        try:
            shapes = conversions.convert(name, lambda _file, key: stored[key][1])
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise InputError(
                f"The checkpoint's parts of {name} are missing or misshapen ({first_line(error)}). Fetch it again."
            ) from error
        found |= {target: (conversions.source(name, target), meta) for target, meta in shapes.items()}
    return found
