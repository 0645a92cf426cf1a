"""The description of a block: which parts it has, by their names, and what they compute, by a probe."""

from dataclasses import dataclass, field
from typing import Any

from .activation import SWIGLU, Activation
from .compat import children_of, parameters_of
from .delta_net import PROJECTIONS, own_weights
from .experts import find_experts

SIDE_NORMS = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")


@dataclass(frozen=True)
class Style:
    """What families with the same parts do differently. The defaults are Llama's."""

    activation: Activation = SWIGLU
    gain_offset: float = 0.0  # Gemma's norms multiply by 1 + weight.
    norms_widen: bool = True  # Whether a float32 weight makes a norm's output float32.
    half_angles: bool = False  # gpt-oss gives the rotary angles once, for both halves of a head.


LLAMA = Style()


@dataclass(frozen=True)
class Layout:
    """A block's parts, by their jobs."""

    block: Any
    attention: Any
    norms: list[Any]  # Before attention and before the MLP; then those of the query, key and value heads, if any.
    qkv: list[Any]  # Three layers; two, where the keys' layer also gives the values; or one that does the work of all.
    # Linear attention has the four of `PROJECTIONS`.
    out: Any
    gate_up: list[Any]  # Two layers, or one. A mixture of experts has none, and no `down`: the block calls its `mlp`.
    down: Any
    output_norms: list[Any] = field(default_factory=list)  # After attention and after the MLP, if any.
    style: Style = LLAMA
    # Gemma 4 can have experts beside its MLP. Then these are the router and the experts, which the block calls,
    side_experts: list[Any] = field(default_factory=list)
    side_norms: list[Any] = field(default_factory=list)  # and the norms after the MLP, before the experts and after.

    @property
    def is_mixture(self) -> bool:
        return self.down is None

    @property
    def is_linear(self) -> bool:
        """Whether its attention is the gated delta rule."""
        return len(self.qkv) == len(PROJECTIONS)

    @property
    def has_output_gate(self) -> bool:
        """Then the queries' layer gives each head a gate too, which attention's output is multiplied by."""
        return len(self.qkv) == 3 and self.qkv[0].out_features == 2 * self.out.in_features

    @property
    def sinks(self) -> Any:
        return parameters_of(self.attention).get("sinks")

    @property
    def output_scale(self) -> Any:
        return getattr(self.block, "layer_scalar", None)

    def linears(self) -> list[Any]:
        mlp = [] if self.is_mixture else [*self.gate_up, self.down]
        return [*self.qkv, self.out, *mlp]

    def called(self) -> list[Any]:
        """The modules that the fused code may call."""
        return [*self.linears(), self.block.mlp] if self.is_mixture else [*self.linears(), *self.side_experts]

    def bypassed(self) -> list[Any]:
        """The modules that the fused code never calls."""
        called = self.called()
        parents = [parent for parent in (self.block, self.attention, self.block.mlp) if parent not in called]
        return [child for parent in parents for child in children_of(parent).values() if child not in called]

    def all_norms(self) -> list[Any]:
        return [*self.norms, *self.output_norms, *self.side_norms]

    def gains(self) -> list[Any]:
        """The weights of the norms that have one."""
        return [norm.weight for norm in self.all_norms() if hasattr(norm, "weight")]

    def fixed_weights(self) -> list[Any]:
        """Those outside the linear layers that the kernels read, and make no gradient for."""
        return [*self.gains(), *own_weights(self.attention)] if self.is_linear else self.gains()


@dataclass(frozen=True)
class Recognised:
    """A block as it was when it was found to compute what the fused code does."""

    block: Any
    bypassed: list[Any]
    eager_attention: Any  # Its family's own function for attention without a kernel.
    attention_options: dict[str, Any]  # What its own code hands to attention, dropout and sinks aside.
    style: Style = LLAMA


def present(parent: Any, *names: str) -> list[Any]:
    children = children_of(parent)
    return [children[name] for name in names if children.get(name) is not None]


def find_parts(block: Any, style: Style = LLAMA) -> Layout:
    is_linear = "linear_attn" in children_of(block)
    attention = block.linear_attn if is_linear else block.self_attn
    mlp = block.mlp
    if "pre_feedforward_layernorm" in children_of(block):
        norms = [block.input_layernorm, block.pre_feedforward_layernorm]
        output_norms = [block.post_attention_layernorm, block.post_feedforward_layernorm]
    else:
        norms = [block.input_layernorm, block.post_attention_layernorm]
        output_norms = []
    if "q_norm" in children_of(attention):
        norms += [attention.q_norm, attention.k_norm, *present(attention, "v_norm")]
    if is_linear:
        qkv = [getattr(attention, name) for name in PROJECTIONS]
        out = attention.out_proj
    else:
        qkv = present(attention, "qkv_proj") or [attention.q_proj, attention.k_proj, *present(attention, "v_proj")]
        out = attention.o_proj
    if "down_proj" not in children_of(mlp) and any(map(find_experts, present(mlp, "experts"))):
        return Layout(block, attention, norms, qkv, out, [], None, output_norms, style)
    side_experts = []
    side_norms = []
    if output_norms and "experts" in children_of(block):
        side_experts = [block.router, block.experts]
        side_norms = [getattr(block, name) for name in SIDE_NORMS]
    *gate_up, down = mlp_layers(mlp)
    return Layout(block, attention, norms, qkv, out, gate_up, down, output_norms, style, side_experts, side_norms)


def mlp_layers(mlp: Any) -> list[Any]:
    """Gate and up, or the one layer that is both, and then down."""
    return [*(present(mlp, "gate_up_proj") or [mlp.gate_proj, mlp.up_proj]), mlp.down_proj]


def epsilon_of(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
