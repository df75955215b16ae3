"""`profile`: when each SM waits, loads and computes in each task."""

from jax_mpk.profiler.recording import Profile, profile

__all__ = ["Profile", "profile"]
