"""One module for each `peftbench NAME` command. Each has `main(argv) -> exit status`."""
