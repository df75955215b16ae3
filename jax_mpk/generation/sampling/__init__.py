"""From logits to tokens: the sampler, penalties, bans and logprobs."""

from .logprobs import MAX_LOGPROBS, Logprob
from .options import Controls, Features, Sampling
from .sampler import NO_TOKEN, candidates, choose

__all__ = ["MAX_LOGPROBS", "NO_TOKEN", "Controls", "Features", "Logprob", "Sampling", "candidates", "choose"]
