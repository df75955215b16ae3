"""From a response format, as OpenAI or vLLM spells it, to a matcher of llguidance's."""

from __future__ import annotations

import functools
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jax_mpk.models import Tokenizer
from jax_mpk.models.errors import first_line

from ..served import Served, require_tokenizer, stop_tokens_of

MOST_CHARACTERS = 1 << 20
# With a bound on spaces, or a model that has nothing to say would write them for ever.
JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}", "lenient": False, "coerce_one_of": False}
_SAFE_CHARACTERS = 2000  # too few to overflow a stack, or to take long
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# llguidance panics at a token of 1,024 bytes. Renamed as a special one, it is never allowed.
_LONG_TOKEN = re.compile(r'"content":"(?:[^"\\]|\\.){256,}"')

Answer = dict[str, Any]  # one of llguidance's grammars


def from_response_format(given: Any) -> Answer | None:
    if hasattr(given, "model_json_schema"):
        return _from_schema(given)
    kind = given.get("type", "text") if isinstance(given, Mapping) else None
    if kind == "text" and given.keys() <= {"type"}:
        return None
    if kind == "json_object" and given.keys() == {"type"}:
        return _from_schema({"type": "object"})
    if kind == "json_schema" and isinstance(named := given.get("json_schema"), Mapping) and "schema" in named:
        return _from_schema(named["schema"])
    raise ValueError(
        'it must be {"type": "text"}, {"type": "json_object"}, or '
        '{"type": "json_schema", "json_schema": {"schema": ...}}'
    )


def from_structured_outputs(given: Any) -> Answer | None:
    if not isinstance(given, Mapping):
        raise ValueError(f"it must be an object with one of {', '.join(_KINDS)}")
    asked = {kind: value for kind, value in given.items() if value is not None and value is not False}
    if not asked:
        return None
    if len(asked) > 1 or not asked.keys() <= {*_KINDS}:
        raise ValueError(f"it must have one of {', '.join(_KINDS)}, and has {', '.join(map(str, asked))}")
    [(kind, value)] = asked.items()
    if kind in ("json", "json_object"):
        return _from_schema(value if kind == "json" else {"type": "object"})
    if kind == "choice":
        if not (isinstance(value, list | tuple) and value and all(isinstance(one, str) for one in value)):
            raise ValueError("choice must be a list of one or more strings")
        return {"lark_grammar": "start: " + " | ".join(json.dumps(one, ensure_ascii=False) for one in value)}
    if not isinstance(value, str):
        raise ValueError(f"{kind} must be text")
    _require_small(value)
    if kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(value, use_ascii='d')}/"}
    return {"lark_grammar": llguidance.grammar_from("gbnf", value) if _GBNF_RULE.search(value) else value}


def _from_schema(schema: Any) -> Answer:
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    schema = json.loads(schema) if isinstance(schema, str) else {} if schema is True else schema
    if not isinstance(schema, Mapping):
        raise ValueError("a JSON schema must be an object")
    return {"json_schema": {**schema, "x-guidance": JSON_OPTIONS}}


def matcher_for(model: Served, reply: str, answer: Answer | None) -> LLMatcher:
    """For a reply's grammar in Lark, in which `@answer` stands for the other. Raises ValueError."""
    grammars = [{"lark_grammar": reply}, *([{"name": "answer", **answer}] if answer else [])]
    return _compiled(vocabulary_of(model), json.dumps({"grammars": grammars}, allow_nan=False)).deep_copy()


def vocabulary_of(model: Served) -> LLTokenizer:
    """The first call holds the GIL for up to a second."""
    return _vocabulary(require_tokenizer(model), model.vocabulary, stop_tokens_of(model))


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, size: int, stop_tokens: tuple[int, ...]) -> LLTokenizer:
    definition = _LONG_TOKEN.sub(lambda found: f'"content":"<|{found.start()}|>"', tokenizer.definition())
    try:
        return LLTokenizer(definition, max(size, tokenizer.size), list(stop_tokens) or None)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        raise ValueError(f"llguidance cannot read the model's tokenizer ({first_line(error)})") from None


@functools.lru_cache(maxsize=32)
def _compiled(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    _require_small(grammar)
    if len(grammar) > _SAFE_CHARACTERS:
        trial = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
        if subprocess.run(trial, input=grammar.encode(), capture_output=True).returncode < 0:
            raise ValueError("it is too large or too deeply nested to compile")
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(problem_of(matcher))
    return matcher


def problem_of(matcher: LLMatcher) -> str:
    problem = first_line(ValueError(matcher.get_error()))[:300]
    if "retrieving it failed" in matcher.get_error():
        return "a $ref must point into the schema itself, since nothing is fetched"
    return "no text can satisfy it" if problem.startswith("NoExtension") else problem


def _require_small(grammar: str) -> None:
    if len(grammar) > MOST_CHARACTERS:
        raise ValueError(f"it has {len(grammar):,} characters, and may have {MOST_CHARACTERS:,}")
