"""The tensor IR, and the scalar expressions and indices that it is written in."""
