"""From a data set, or from a seed, to the micro-batches of each step."""
