"""What a checkpoint needs of torch.distributed.checkpoint, and torch offers under no public name."""

import enum
import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from .folder import CheckpointError

# All that describes stored tensors. BytesStorageMetadata is left out, since DCP unpickles such an entry freely.
METADATA_NAMES = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def enum_member(kind: Any, name: str) -> enum.Enum:
    """Stands in for getattr, by which early releases of Python 3.11 and 3.12 pickle the member of an enum."""
    if not isinstance(kind, enum.EnumMeta):
        raise forbidden(f"the attribute {name}")
    return kind[name]


def forbidden(wanted: str) -> CheckpointError:
    return CheckpointError(
        f"its state/.metadata asks for {wanted!r:.100}, which no checkpoint of ours has and which could run code. "
        "Nothing of it ran. Give --resume another step."
    )


class MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return enum_member
        if name not in METADATA_NAMES.get(module, ()):
            raise forbidden(f"{module}.{name}")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    """Up to torch 2.14, DCP's own reader passes .metadata to pickle.load. Tensors are read with `weights_only`."""

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return MetadataUnpickler(file).load()
