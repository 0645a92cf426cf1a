"""--check: the chosen recipe against stock eager in float32. Start reading in verdict.py."""
