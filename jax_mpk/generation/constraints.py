"""From a request's options to the tokens that end its text, and to what binds the others."""

from __future__ import annotations

from .checks import OptionError, checked_tokens, naming
from .output.replies import ReplyFormat
from .request_options import RequestOptions
from .sampling import grammars
from .sampling.masks import Constraint
from .served import Served, stop_tokens_of

_ANSWER = "start: @answer"


def constraint_for(
    model: Served, asked: RequestOptions, reply: ReplyFormat | None
) -> tuple[frozenset[int], Constraint]:
    own = {*stop_tokens_of(model), *(reply.stop_tokens if reply else ())}
    stops = {*checked_tokens(own if asked.stop_tokens is None else asked.stop_tokens, model.vocabulary)}
    stops |= reply.stop_tokens if reply and stops else set()
    option, answer = _answer(asked)
    with naming("tools"):
        lark = reply.grammar(bool(answer)) if reply else _ANSWER if answer else None
    if lark is None:
        stops -= own if asked.ignore_eos else set()
        return frozenset(stops), Constraint(stops, asked.min_tokens if stops else 0)
    if answer and asked.tools:
        with naming(option):  # alone too, so that a fault names the right option
            grammars.matcher_for(model, _ANSWER, answer)
    with naming("tools" if asked.tools else option):
        matcher = grammars.matcher_for(model, lark, answer)
    # Nothing can follow a grammar's end, so that is never ignored.
    return frozenset(stops | own), Constraint(
        stops | own, asked.min_tokens, matcher, grammars.vocabulary_of(model), own
    )


def _answer(asked: RequestOptions) -> tuple[str, grammars.Answer | None]:
    """With the option that gives it."""
    readers = {
        "response_format": grammars.from_response_format,
        "structured_outputs": grammars.from_structured_outputs,
    }
    found = []
    for option, read in readers.items():
        with naming(option):
            if (given := getattr(asked, option)) is not None and (answer := read(given)):
                found.append((option, answer))
    if len(found) > 1:
        raise OptionError("structured_outputs", "response_format binds the answer already")
    return found[0] if found else ("", None)
