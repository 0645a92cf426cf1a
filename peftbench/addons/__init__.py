"""Optional parts of a run. They take plain torch objects, and import neither the script nor a command."""
