"""Ranks: starting them, sharding over them, the links between them, and watching them."""
