"""Compiles a model's programs, and runs the scheduler's batches with them."""
