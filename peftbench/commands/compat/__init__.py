"""The patches and private APIs of torch, Triton and Thunder that only the commands need."""
