"""From tokens to what a caller reads: text, stop strings, reasoning and tool calls. No JAX."""
