"""Released names. The code is in `plan`."""

from .compat.fake_tensors import make_fake
from .plan.estimate import CUBLAS_BYTES, Estimate, between, depths_to_trace
from .plan.ledger import (
    ACTIVATIONS,
    ALIGNMENT,
    COMPONENTS,
    GATHERED,
    GRADIENTS,
    LOGITS,
    OPTIMIZER,
    WEIGHTS,
    Ledger,
    Peaks,
)
from .plan.tracing import as_on_a_gpu, cut_at_blocks, trace

__all__ = [
    "ACTIVATIONS",
    "ALIGNMENT",
    "COMPONENTS",
    "CUBLAS_BYTES",
    "GATHERED",
    "GRADIENTS",
    "LOGITS",
    "OPTIMIZER",
    "WEIGHTS",
    "Estimate",
    "Ledger",
    "Peaks",
    "as_on_a_gpu",
    "between",
    "cut_at_blocks",
    "depths_to_trace",
    "make_fake",
    "trace",
]
