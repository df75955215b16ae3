"""Helpers that several test folders share."""

import sys
from pathlib import Path

# For benchmarks/, which is not installed. It goes last, so that it never hides the installed package.
sys.path.append(str(Path(__file__).parents[2]))
