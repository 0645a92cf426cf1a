"""The head sizes that the kernels of attention inside documents take, and how they run each on Hopper."""

from typing import NamedTuple

import triton


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # A cap, so that one more program fits on a multiprocessor.
    early: bool = False  # A backward kernel makes the weights' gradient before the weights, in more registers.
    apart: bool = False  # Keys' and values' gradients get a launch each, where the registers cannot hold both.

    def settings(self, head_size: int) -> dict[str, int | None]:
        sizes = {"QUERIES": self.queries, "KEYS": self.keys, "SIZE": triton.next_power_of_2(head_size)}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Tilings(NamedTuple):
    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling


# Heads of any other size stay on torch's flash attention.
TILINGS = {
    64: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3, early=True)),
    96: Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 4), Tiling(64, 64, 4, 2, early=True)),
    128: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2, early=True)),
    256: Tilings(Tiling(64, 64, 4, 3), Tiling(128, 32, 8, 3, early=True), Tiling(32, 128, 8, 3, apart=True)),
}
ENOUGH_KEYS = 32768  # Tokens times heads of keys. Fewer leave multiprocessors idle while the longest programs end.
