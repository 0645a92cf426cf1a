"""Released names. The code is in `plan.text`."""

from .plan.text import batch_text, describe, range_text, rate_text, table

__all__ = ["batch_text", "describe", "range_text", "rate_text", "table"]
