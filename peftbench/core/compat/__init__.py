"""Every patch and private API of torch, transformers, peft and Thunder that a run needs."""
