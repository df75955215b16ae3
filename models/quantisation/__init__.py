"""Quantised weights and KV caches: how the device holds them, and how checkpoints store them."""
