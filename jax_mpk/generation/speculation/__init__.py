"""Speculative decoding: proposing draft tokens, verifying them, and deciding when that pays."""
