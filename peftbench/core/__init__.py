"""One run: all that a lone copy of benchmark_peft.py can do. Start reading in run.py."""
