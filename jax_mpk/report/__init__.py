"""`explain`: what the compiler makes of a step, with no GPU and no weights."""

from jax_mpk.report.summary import Report, StageSummary, explain

__all__ = ["Report", "StageSummary", "explain"]
