"""What the tests of `peftbench graphs` share."""

import time

import torch
from harness import ROOT

from peftbench.commands.graphs import repro
from peftbench.core.compat.thunder import import_thunder

SAMPLE = ROOT / "tests/formats/graphs-1.json"
PLANTED_SECONDS = 0.05


def planted_executor():
    """In Thunder, tanh is slow, cos is wrong and erf fails."""
    thunder = import_thunder()
    executor = thunder.extend.OperatorExecutor("planted")

    def slow(x):
        time.sleep(PLANTED_SECONDS)
        return torch.tanh(x)

    def broken(x):
        raise RuntimeError("planted failure")

    for name, function in {"tanh": slow, "cos": torch.sin, "erf": broken}.items():
        symbol = getattr(thunder.torch, name)
        operator = executor.register_operator(f"planted_{name}", like=symbol, fn=function)
        executor.register_implementation(symbol, operator, checker=lambda _: True)
    return executor


def loaded(part):
    namespace = {"__name__": __name__}
    exec(repro.script(part, None), namespace)
    return namespace["Part"](), namespace["make_call"]()
