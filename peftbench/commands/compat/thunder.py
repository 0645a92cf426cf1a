"""How lightning-thunder 0.2.7's dynamo backend split a graph. It keeps that only in undocumented attributes."""

from typing import Any

from torch.fx import GraphModule


class Split:
    """Of the one graph that the backend has compiled. `module` has a submodule for each part, with no compiler."""

    def __init__(self, backend: Any) -> None:
        self.info = backend.subgraph_infos[0]
        self.module: GraphModule = self.info.original_split_graph_module.split_graph_module
        self.reasons: list[Any] = self.info.split_reasons  # For the whole graph. Each names its node.

    @staticmethod
    def part_number(submodule_name: str) -> int:
        return int(submodule_name.removeprefix("submod_"))

    def goes_to_thunder(self, part_number: int) -> bool:
        return part_number in self.info.original_split_graph_module.supported_indexes

    def jitted(self, submodule: GraphModule) -> Any:
        """For a part that goes to Thunder."""
        return self.info.submodule_to_compiled_functions[submodule].compiled_fn
