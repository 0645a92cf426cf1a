"""Fake tensors and dispatch modes, which torch 2.10 to 2.14 keep private, and what a step needs to run on them."""

import contextlib
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

Patch = AbstractContextManager[Any]
DELTA_RULE = "torch_chunk_gated_delta_rule"
DELTA_RULE_ROW = 2 * 64  # Tokens.


def do_nothing(*_: Any, **__: Any) -> None:
    pass


def fake_tensor_mode() -> FakeTensorMode:
    """In it, new tensors have shapes and storages, but no memory."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def make_fake(model: nn.Module) -> None:
    """Replace each meta tensor by an empty one of the present mode. Unlike `to_empty`, this keeps ties."""
    fakes: dict[Tensor, Any] = {}
    for module in model.modules():
        for slots in (module._parameters, module._buffers):
            for name, old in slots.items():
                if old is None:
                    continue
                if old not in fakes:
                    new = torch.empty(old.shape, dtype=old.dtype)
                    fakes[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                slots[name] = fakes[old]


def local_storage(tensor: Tensor) -> torch.UntypedStorage:
    """Of this rank's shard. The public `to_local` goes through autograd, and so would be part of a trace."""
    shard = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return shard.untyped_storage()


def watching_resizes(on_resize: Callable[[torch.UntypedStorage], None]) -> Patch:
    """Call it after each resize of a storage. No dispatch mode sees those."""
    stock_resize = torch.UntypedStorage.resize_

    def resize(storage: torch.UntypedStorage, size: int) -> None:
        stock_resize(storage, size)
        on_resize(storage)

    return patch.object(torch.UntypedStorage, "resize_", resize)


def dropout_as_on_a_gpu() -> Patch:
    """A GPU keeps a mask of one byte an element. A CPU keeps floats, and torch has no switch for that."""

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if training and p else x

    return patch.object(F, "dropout", dropout)


def attention_as_on_a_gpu(math_only: bool) -> Patch:
    """SDPA chooses its kernel by the tensors' device, and a CPU's choice would keep other tensors than a GPU's."""
    stock_attention: Any = F.scaled_dot_product_attention

    def attention(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if math_only or (query.dtype == torch.float32 and kwargs.get("enable_gqa")):
            with sdpa_kernel(SDPBackend.MATH):
                return stock_attention(query, *args, **kwargs)
        kwargs["dropout_p"] = 0.0  # A GPU's kernels drop out with no mask.
        return stock_attention(query, *args, **kwargs)

    return patch.object(F, "scaled_dot_product_attention", attention)


def workspace_bytes(operator: Any, arguments: Any) -> int:
    """What a GPU's attention holds during its backward pass in 16 bits, and a CPU's does not.

    It sums the query's gradient in float32. Grouped keys and values get a gradient for each query head first.
    """
    if operator is not torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        return 0
    _, query, key, *_ = arguments
    if query.dtype == torch.float32:
        return 0
    is_grouped = key.shape[1] < query.shape[1]
    return query.numel() * torch.float32.itemsize + is_grouped * 2 * query.nbytes


class FlexMemory(torch.autograd.Function):
    """Allocates and keeps what flex_attention does, and computes nothing."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out = query.new_empty(*query.shape[:-1], value.shape[-1])
        log_sum_exp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        context.save_for_backward(query, key, value, out, log_sum_exp)
        return out, log_sum_exp

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(tensor) for tensor in context.saved_tensors[:3])


@contextlib.contextmanager
def flex_attention_as_on_a_gpu() -> Iterator[None]:
    """On a CPU it has neither a backward pass nor sinks. Its masks have a value for a tile, and count for nothing."""

    def attention(_module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **settings: Any) -> Any:
        out, log_sum_exp = FlexMemory.apply(query, key, value)
        if (sinks := settings.get("s_aux")) is not None:  # transformers rescales the output for them.
            out = out * torch.sigmoid(log_sum_exp.to(out.dtype) - sinks[:, None])[..., None]
        return out.transpose(1, 2).contiguous(), None

    with (
        patch.dict(transformers.AttentionInterface._global_mapping, flex_attention=attention),
        patch.dict(transformers.AttentionMaskInterface._global_mapping, flex_attention=do_nothing),
    ):
        yield


@contextlib.contextmanager
def delta_rule_in_two_chunks(layers: list[nn.Module]) -> Iterator[None]:
    """transformers 5.17 to 5.27 loop over a row's chunks in Python, which takes minutes on fake tensors.

    Rows of two chunks, and as many more of them, keep tensors of the same sizes. A kernel could not run here at all.
    """

    def in_short_rows(stock: Callable[..., Any], *inputs: Tensor, g: Tensor, beta: Tensor, **settings: Any) -> Any:
        def run(parts: Sequence[Tensor]) -> Tensor:
            rows, length = parts[0].shape[:2]
            *cut, cut_g, cut_beta = (part.reshape(-1, min(length, DELTA_RULE_ROW), *part.shape[2:]) for part in parts)
            out, _ = stock(*cut, g=cut_g, beta=cut_beta, **settings)
            return out.reshape(rows, length, *out.shape[2:])

        whole = (*inputs, g, beta)
        rest = g.shape[1] % DELTA_RULE_ROW
        if rest in (0, g.shape[1]):
            return run(whole), None
        return torch.cat([run([part[:, :-rest] for part in whole]), run([part[:, -rest:] for part in whole])], 1), None

    with contextlib.ExitStack() as stack:
        for module in {sys.modules[type(layer).__module__] for layer in layers}:
            if stock := getattr(module, DELTA_RULE, None):
                stack.enter_context(
                    patch.object(module, DELTA_RULE, functools.partial(in_short_rows, inspect.unwrap(stock)))
                )
        yield


def without_triton_launches(on_launch: Callable[[str, list[Any]], None] = do_nothing) -> Patch:
    """`kernel[grid](...)` only reports its name and arguments. Triton 3.6 to 3.9 take no fake tensors."""

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: on_launch(kernel.fn.__name__, [*args, *kwargs.values()])

    return patch("triton.runtime.jit.KernelInterface.__getitem__", launcher)


def writes_an_argument(operator: Any) -> bool:
    """Only an operator's private schema tells."""
    return operator._schema.is_mutable


def without_all_reduce() -> Patch:
    """torch 2.10 cannot fake it."""
    return patch.object(dist, "all_reduce", do_nothing)


def without_fake_tensor_logs() -> Patch:
    """torch logs each error on fake tensors that it also raises."""
    return patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)


def skip_graph_capture_checks(optimizer: torch.optim.Optimizer) -> None:
    """From torch 2.13 they can open a CUDA context. Their names depend on the version."""
    for name in dir(optimizer):
        if name.endswith("_graph_capture_health_check"):
            setattr(optimizer, name, do_nothing)
