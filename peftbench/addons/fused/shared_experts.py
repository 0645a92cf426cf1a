"""A mixture's shared expert: a gated MLP for every token, which the family's own code calls beside the experts."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .activation import Activation
from .compat import children_of
from .experts import find_experts
from .layout import mlp_layers, present
from .mlp import mlp_around_linears, skip_and_mlp
from .pointwise import can_launch_on
from .probing import TOKENS, StandIn, Unsupported, draw
from .reading import is_plain, read_layers
from .recognise import find_activation


@dataclass(frozen=True)
class SharedExpert:
    module: Any
    activation: Activation


def find_shared_experts(block: Any) -> list[Any]:
    mixtures = [mlp for mlp in present(block, "mlp") if find_experts(mlp)]
    return [child for mlp in mixtures for child in mlp.children() if "down_proj" in children_of(child)]


def is_as_built(module: Any) -> bool:
    """Whether the parts beside its linear layers, which the kernels never call, do nothing but their class's code."""
    layers = mlp_layers(module)
    return all(is_plain(child) for child in children_of(module).values() if child not in layers)


@torch.no_grad()
def recognise_shared_expert(module: Any) -> SharedExpert:
    random = torch.Generator().manual_seed(0)
    try:
        layers = mlp_layers(module)
        stand_ins = [StandIn(layer, random) for layer in layers]
        twin = copy.deepcopy(module, dict(zip(map(id, layers), stand_ins, strict=True))).train()
        if twin.state_dict() or any(getattr(part, "p", None) for part in twin.modules()):
            raise Unsupported("they have weights or dropout of their own")
        if "forward" in vars(module) or not is_as_built(module):
            raise Unsupported("they are already fused, patched or hooked")
        return SharedExpert(module, find_activation(twin, stand_ins, draw(random, TOKENS, layers[0].in_features) / 4))
    except (AttributeError, TypeError) as error:
        raise Unsupported("they do not run as a Llama MLP does") from error


def forward(known: SharedExpert, hidden_states: Tensor) -> Tensor:
    module = known.module
    if not module.training and not can_launch_on(hidden_states):
        return type(module).forward(module, hidden_states)
    if not is_as_built(module):
        warnings.warn("A fused shared expert runs its stock code, because a part of it is hooked.", stacklevel=2)
        return type(module).forward(module, hidden_states)
    if not can_launch_on(hidden_states):
        raise RuntimeError(f"The fused kernels need a CUDA device, and the model is on {hidden_states.device}.")
    modules = mlp_layers(module)
    with torch.cuda.device_of(hidden_states):  # Triton launches on the current device.
        layers = read_layers(modules, hidden_states)
        if layers is None:
            return mlp_around_linears(hidden_states, modules, known.activation)
        _, out = skip_and_mlp(hidden_states.flatten(0, -2).contiguous(), None, 0.0, layers, known.activation)
    return out.view_as(hidden_states)
