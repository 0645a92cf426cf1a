"""Functions for --kernels: right, wrong and failing."""

import ctypes
import datetime
import itertools
import multiprocessing
import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def mlps(model):
    return [module for name, module in model.named_modules() if name.endswith(".mlp")]


def with_activation(model, activation):
    for mlp in mlps(model):
        mlp.act_fn.forward = activation
    return ["activation"]


def on_call(model, number, action):
    calls = itertools.count(1)
    model.register_forward_pre_hook(lambda *_: action() if next(calls) == number else None)
    return ["hook"]


def right(model):
    return with_activation(model, lambda x: x * torch.sigmoid(x))


def wrong_forward(model):
    return with_activation(model, torch.nn.functional.gelu)


def wrong_backward(model):
    return with_activation(model, lambda x: x * torch.sigmoid(x).detach())


def not_finite(model):
    return with_activation(model, lambda x: x * float("nan"))


def cuts_gradient(model):
    return with_activation(model, lambda x: torch.nn.functional.silu(x).detach())


def breaks_graph(model):
    return with_activation(model, torch.compiler.disable(lambda x: torch.nn.functional.silu(x)))


def beyond_thunder(model):
    return with_activation(model, lambda x: torch.nn.functional.silu(x) * torch.sinc(x))


def every_block_differs(model):
    for index, mlp in enumerate(mlps(model)):
        mlp.act_fn.forward = eval(f"lambda x: x * {index + 1}")
    return ["activation"]


def recompiles_later(model):
    return on_call(model, 6, lambda: with_activation(model, lambda x: x * torch.sigmoid(x)) and None)


def unfreezes_norm(model):
    model.get_base_model().model.norm.weight.requires_grad_()
    return ["norm"]


def changes_nothing(model):
    return []


def adds_empty_tensor(model):
    mlps(model)[0].register_buffer("extra", torch.empty(3, device="meta"))
    return ["extra"]


def zeroes_head(model):
    return ["head"]


zeroes_head.after_load = lambda model: model.get_output_embeddings().weight.data.zero_()


def doubles_loss(model):
    stock = model.get_base_model().loss_function
    model.get_base_model().loss_function = lambda *args, **kwargs: 2 * stock(*args, **kwargs)
    return ["loss"]


def chatty(model):
    print("noise from Python")
    os.write(1, b"noise from C\n")
    return ["nothing"]


def one_slow_step(model):
    return on_call(model, 4, lambda: time.sleep(1))


def slow_second_rank(model):
    model.register_forward_pre_hook(lambda *_: time.sleep(0.3 * int(os.environ["RANK"])))
    return ["hook"]


def ctrl_c(model):
    last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    return on_call(model, 6, lambda: signal.raise_signal(signal.SIGINT) if last_rank else None)


def preempted(model):
    return on_call(model, 4, lambda: signal.raise_signal(signal.SIGTERM))


def out_of_memory(model):
    last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    return on_call(model, 3, lambda: torch.empty(2**50, device=model.device) if last_rank else None)


def on_last_rank(action):
    """A function for --kernels that calls `action` in the last rank's fourth pass."""

    def kernels(model):
        return on_call(model, 4, lambda: action() if int(os.environ["RANK"]) == dist.get_world_size() - 1 else None)

    return kernels


raises = on_last_rank(lambda: 1 / 0)
quits = on_last_rank(lambda: sys.exit(0))
killed = on_last_rank(lambda: signal.raise_signal(signal.SIGKILL))
frozen = on_last_rank(lambda: signal.raise_signal(signal.SIGSTOP))
stalls = on_last_rank(lambda: time.sleep(600))


def all_stall(model):
    return on_call(model, 4, lambda: time.sleep(600))


def head_freezes(model):
    return on_call(model, 4, lambda: signal.raise_signal(signal.SIGSTOP) if os.environ["RANK"] == "0" else None)


def all_killed(model):
    return on_call(model, 4, lambda: (dist.barrier(), os.killpg(0, signal.SIGKILL)))


def killed_while_others_are_deaf(model):
    """Under NCCL the other ranks get no error. They wait in C++, where no signal handler runs."""

    def act():
        if os.environ["RANK"] == "0":
            signal.raise_signal(signal.SIGKILL)
        dist.HashStore().wait(["never"], datetime.timedelta(seconds=600))

    return on_call(model, 4, act)


def slow_but_well(model):
    """A long build, in which one rank holds the GIL and the other ends a forked child; then long steps."""
    time.sleep(1)
    if os.environ["RANK"] == "1":
        ctypes.PyDLL(None).sleep(5)
    else:
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])).start()
        time.sleep(5)
        child.terminate()
    model.register_forward_pre_hook(lambda *_: time.sleep(0.5))
    return ["hook"]


def reads_values(model):
    return with_activation(model, lambda x: x * x.max().item())
