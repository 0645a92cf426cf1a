"""Jobs around `benchmark_peft.py`."""
