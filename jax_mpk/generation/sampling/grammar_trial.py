"""Compiles the grammar on stdin, in a process of its own. Only its exit status counts.

llguidance recurses once for each rule in a chain, and a stack that overflows ends the process. Some long
expressions also take it minutes. It runs by its path, since importing jax_mpk's packages takes a second.
"""

import resource
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_CPU_SECONDS = 2
_STACK_BYTES = 2 << 20  # a quarter of a usual thread's


def _compile(grammar: str) -> None:
    if not LLMatcher.validate_grammar(grammar):  # without a tokenizer, it takes any special token
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.read()]).start()
