"""Tokenizers for each format of tool calls, and ways to read a reply or to write one under its grammar."""

import json
import random
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import llguidance
import numpy as np
import tokenizers

from jax_mpk.generation.output.replies import ReplyFormat, Tools, whole_calls
from jax_mpk.models import Tokenizer
from jax_mpk.models.tokenizer.chat_template import ChatTemplate

END = "<|stop|>"
KINDS = ("special", "added", "text")  # what a tokenizer may make of a marker
# Tokens that span the boundaries between a grammar's lexemes.
PIECES = (
    '{"',
    '":',
    '",',
    '"}',
    "}}",
    '"}}\n',
    "}]",
    "})",
    ")]",
    "',",
    ">\n",
    "\n</",
    "\n\n",
    "],",
    " {",
    "=[",
)


class Family(NamedTuple):
    markers: tuple[str, ...]
    call: str  # of f, with x="é" and n=3
    prompt_end: str = ""


_JSON = '{"name": "f", "arguments": {"n": 3, "x": "é"}}'
_XML = "<function=f>\n<parameter=n>\n3\n</parameter>\n<parameter=x>\né\n</parameter>\n</function>"
FAMILIES = {
    "hermes": Family(("<tool_call>", "</tool_call>"), f"<tool_call>\n{_JSON}\n</tool_call>"),
    "qwen-xml": Family(("<tool_call>", "</tool_call>"), f"<tool_call>\n{_XML}\n</tool_call>"),
    "gemma4": Family(
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
        '<|tool_call>call:f{n:3,x:<|"|>é<|"|>}<tool_call|>',
    ),
    "llama3": Family(
        ("<|python_tag|>", "<|eom_id|>"), "<|python_tag|>" + _JSON.replace("arguments", "parameters")
    ),
    "mistral": Family(("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), '[TOOL_CALLS]f[ARGS]{"n": 3, "x": "é"}'),
    "mistral-list": Family(("[TOOL_CALLS]",), f'[TOOL_CALLS] [{_JSON[:-1]}, "id": "a1b2c3d4e"}}]'),
    "lfm2": Family(
        ("<|tool_call_start|>", "<|tool_call_end|>"), "<|tool_call_start|>[f(n=3, x='é')]<|tool_call_end|>"
    ),
    "olmo3": Family(
        ("<function_calls>", "</function_calls>"), '<function_calls>f(n=3, x="é")</function_calls>'
    ),
    "granite3": Family(("<|tool_call|>", "<|start_of_role|>"), f"<|tool_call|>[{_JSON}]"),
    "phi4-mini": Family(
        ("<|tool_call|>", "<|/tool_call|>", "<|tool|>", "<|/tool|>"), f"<|tool_call|>[{_JSON}]<|/tool_call|>"
    ),
    "nemotron-json": Family(("<TOOLCALL>", "</TOOLCALL>"), f"<TOOLCALL>[{_JSON}]</TOOLCALL>"),
    "harmony": Family(
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"),
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 3, "x": "é"}',
        "<|start|>assistant",
    ),
}
TAGGED = [name for name in FAMILIES if name != "harmony"]
CALLED = ("f", {"n": 3, "x": "é"})


def an_object(required=None, **properties):
    required = [*properties] if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


PARAMETERS = an_object(n={"type": "integer"}, x={"type": "string"})


class Vocabulary:
    """A token for each byte, a few longer ones, and the markers."""

    def __init__(self, markers=(), kind="special", template=None):
        bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pieces = sorted(bytewise.alphabet()) + [bytewise.pre_tokenize_str(each)[0][0] for each in PIECES]
        inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(pieces)}, []))
        inner.pre_tokenizer, inner.decoder = bytewise, tokenizers.decoders.ByteLevel()
        inner.add_special_tokens([END, *(markers if kind == "special" else ())])
        inner.add_tokens(["<b>", *(markers if kind == "added" else ())])
        self.inner, self.markers = inner, markers
        self.tokenizer = Tokenizer(
            inner, template and ChatTemplate(template, {"bos_token": "", "eos_token": END}), END
        )
        self.end = inner.token_to_id(END)
        self.for_matchers = llguidance.LLTokenizer(inner.to_str(), eos_token=self.end)


@cache
def vocabulary_of(name, kind="special", reasoning=()):
    return Vocabulary((*FAMILIES[name].markers, *reasoning), kind, template=" ".join(reasoning))


class Reply:
    """One request's view of a reply in a format. answer is a subgrammar of llguidance's."""

    def __init__(self, name, tools=None, answer=None, prompt_end=None, vocabulary=None, **options):
        self.vocabulary, self._answer = vocabulary or vocabulary_of(name), answer
        prompt_end = FAMILIES[name].prompt_end if prompt_end is None else prompt_end
        tools = tools and Tools(tools, format=name, **options)
        self.format = ReplyFormat(self.vocabulary.tokenizer, prompt_end, tools)
        self._matcher = None

    def read(self, text):
        """The reasoning, the answer and the calls, which must not depend on how the text is cut."""
        rng = random.Random(len(text))
        seeded = [sorted(rng.choices(range(len(text) + 1), k=count)) for count in (1, 2, 3, 5, 8)]
        results = [self._read_in_pieces(text, cuts) for cuts in ([], range(len(text) + 1), *seeded)]
        assert all(each == results[0] for each in results), text
        reasoning, answer, calls, self.streamed = results[0]
        return reasoning, answer, [(call.name, json.loads(call.arguments)) for call in calls]

    def _read_in_pieces(self, text, cuts):
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        splitter, spanner = self.format.splitter(), self.format.splitter()
        parts = [splitter.push(piece, at == len(pieces)) for at, piece in enumerate(pieces, 1)]
        spans = [
            span for at, piece in enumerate(pieces, 1) for span in spanner.spans(piece, at == len(pieces))
        ]
        assert "".join(span for span, _ in spans) == text
        deltas = [delta for each in parts for delta in each.calls]
        named = [delta.index for delta in deltas if delta.name]
        assert named == list(range(len(named)))
        streamed = ["".join(each.arguments for each in deltas if each.index == index) for index in named]
        reasoning, answer = ("".join(each[field] for each in parts) for field in (0, 1))
        return reasoning, answer, whole_calls(deltas), streamed

    def matcher(self):
        if self._matcher is None:
            grammars = [{"lark_grammar": self.format.grammar(self._answer is not None)}]
            grammars += [{"name": "answer", **self._answer}] if self._answer else []
            grammar = json.dumps({"grammars": grammars})
            self._matcher = llguidance.LLMatcher(self.vocabulary.for_matchers, grammar, log_level=0)
            assert not self._matcher.is_error(), self._matcher.get_error()
        return self._matcher.deep_copy()

    def allows(self, text, is_spelled_out=False):
        encode = self.vocabulary.inner.encode
        tokens = [token for piece in (text if is_spelled_out else [text]) for token in encode(piece).ids]
        matcher = self.matcher()
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*tokens, self.vocabulary.end]
        )

    def write(self, seed, temptations=(), most=400):
        """What a model might write that draws at random, and now and then tries a marker or a temptation.

        None if it has not finished in time. The grammar must never leave it without a token.
        """
        rng, matcher, inner = random.Random(seed), self.matcher(), self.vocabulary.inner
        usual = {token for each in "abfx019 \n\"',]})<-" for token in inner.encode(each).ids}
        usual |= set(range(256, inner.get_vocab_size()))
        wishes, tokens, wished = [*self.vocabulary.markers, *temptations], [], []
        while len(tokens) < most:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            assert not matcher.is_error(), (inner.decode(tokens, False), matcher.get_error())
            if not wished and rng.random() < 0.2:
                wish = rng.choice(wishes)
                wished = [token for piece in rng.choice([wish, [wish]]) for token in inner.encode(piece).ids]
            if wished and wished[0] in allowed:
                token = wished.pop(0)
            else:
                liked = [each for each in allowed if each in usual]
                token, wished = rng.choice(liked if liked and rng.random() < 0.7 else allowed), []
            if token == self.vocabulary.end:
                return inner.decode(tokens, skip_special_tokens=False)
            assert matcher.consume_token(token), (inner.decode(tokens, False), matcher.get_error())
            tokens.append(token)
        return None
