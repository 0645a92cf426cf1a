"""The model: its config, its adapters, its weights, and what is read off it."""
