"""Whatever a model wants to say, a bound answer fits its format; or the format is refused at once."""

import json
import random
import re

import jsonschema
import numpy as np
import pydantic
import pytest
from support.tiers import slow
from tiny_checkpoints import END, write_checkpoint, write_scripted
from tokenizers import Tokenizer, decoders, models, normalizers

from jax_mpk import Engine, StepModel, generate
from jax_mpk.generation import Chat
from jax_mpk.generation.checks import OptionError
from jax_mpk.models import load

WORDS = ["a", "b c", 'q"\\', "é", "", "</think>", "<|end|>"]
# A random model would seldom close a string or a list by itself.
HURRIED = {"logit_bias": {1: 3, 60: 3, 92: 3, END: 3}, "temperature": 1.0, "max_tokens": 200}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine(load(write_checkpoint(tmp_path_factory.mktemp("model"))), engine="xla", batch_sizes=[])


def drawn_schema(draw, depth=0):
    def inner():
        return drawn_schema(draw, depth + 1)

    least = draw.randint(0, 2)
    leaves = [
        lambda: {
            "type": "integer",
            "minimum": draw.randint(-20, 5),
            "exclusiveMaximum": draw.randint(7, 300),
        },
        lambda: {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 99},
        lambda: {"type": "number", "minimum": -0.5, "maximum": 2.25},
        lambda: {"type": "string", "minLength": least, "maxLength": least + 3},
        lambda: {"type": "string", "pattern": r"^[a-c]{2}\d$"},
        lambda: {"type": ["boolean", "null"]},
        lambda: {"enum": [*draw.sample(WORDS, 2), 3, None]},
        lambda: {"$ref": "#/$defs/tree"},
    ]

    def an_object():
        names, extra = draw.sample(WORDS, 3), draw.choice([False, False, {"type": "null"}])
        properties = {name: inner() for name in names}
        return {
            "type": "object",
            "properties": properties,
            "required": names[:least],
            "additionalProperties": extra,
        }

    branches = [
        an_object,
        an_object,
        lambda: {"type": "array", "items": inner(), "minItems": least, "maxItems": 3},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
        lambda: {"anyOf": [inner(), inner()]},
    ]
    return draw.choice([branches, branches + leaves, leaves][depth])()


def in_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


@pytest.mark.parametrize("seeds", [range(40), slow(range(40, 1000))])
def test_every_finished_answer_fits_its_schema(engine, seeds):
    tree = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}]}
    schemas = [drawn_schema(random.Random(seed)) | {"$defs": {"tree": tree}} for seed in seeds]
    requests = [
        engine.submit("Hi", response_format=in_format(schema), seed=seed, **HURRIED)
        for seed, schema in zip(seeds, schemas, strict=True)
    ]
    finished = [(one.result(), schema) for one, schema in zip(requests, schemas, strict=True)]
    finished = [(completion.text, schema) for completion, schema in finished if completion.finish == "stop"]
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema)
    assert len(finished) > len(seeds) * 0.7


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"regex": r"^\d{3}/[é\n]$"}, r"[0-9]{3}/[é\n]"),
        ({"choice": ['a"/', "🙂", "<|end|>"], "json": None}, r'a"/|🙂|<\|end\|>'),
        ({"grammar": 'root ::= word " " word\nword ::= "yes" | "no"'}, "(yes|no) (yes|no)"),
        ({"grammar": '?start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"json": '{"const": [1]}'}, r"\[\s*1\s*\]"),
        ({"regex": r"<\|end\|><\|pad\|>"}, r"<\|end\|><\|pad\|>"),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
)
def test_the_spellings_of_vllm(engine, given, pattern):
    for request in [engine.submit("Hi", structured_outputs=given, seed=seed, **HURRIED) for seed in range(3)]:
        assert request.result().finish == "stop" and re.fullmatch(pattern, request.result().text)


def test_a_model_cannot_write_spaces_for_ever(engine):
    space, schema = engine.model.tokenizer.encode(" ")[0], {"const": {"a": 1}}
    completion = engine.submit("Hi", response_format=in_format(schema), logit_bias={space: 100}).result()
    assert json.loads(completion.text) == {"a": 1}


def test_reasoning_is_free_and_the_answer_is_a_pydantic_model(tmp_path):
    class Answer(pydantic.BaseModel, extra="forbid"):
        is_wet: bool

    model = load(write_scripted(tmp_path, [":", "[THINK]", "Hm", " so", "[/THINK]", "Rain", "<|end|>"]))
    options = {"response_format": Answer, "engine": "xla", "max_tokens": 200}
    for completion in (generate(model, "Hi", **options), Chat(model, capacity=256, **options).send("Hi")):
        assert completion.reasoning == "Hm so" and completion.finish == "stop"
        Answer.model_validate_json(completion.text)


def chain(count):
    return "start: a0\n" + "".join(f"a{at}: a{at + 1}\n" for at in range(count)) + f'a{count}: "x"'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "xml"}}, "it must be"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "it must be"),
        ({"response_format": in_format({"$ref": "http://127.0.0.1:9/other.json"})}, "nothing is fetched"),
        ({"response_format": in_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": in_format({"not": {}, "x-guidance": {"lenient": True}})}, "not"),
        ({"response_format": in_format({"type": "integer", "minimum": 3, "maximum": 2})}, "Unsatisfiable"),
        ({"response_format": in_format({"$ref": "#"})}, "no text can satisfy it"),
        ({"response_format": in_format({"const": "a" * 2**20})}, "may have 1,048,576"),
        ({"structured_outputs": {"regex": "("}}, "invalid regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "has regex, choice"),
        ({"structured_outputs": {"structural_tag": "a"}}, "has structural_tag"),
        ({"structured_outputs": {"choice": []}}, "one or more strings"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "missing"),
        ({"structured_outputs": {"grammar": chain(20_000)}}, "too large or too deeply nested"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "already"),
        ({"logit_bias": {"259": 1}}, "outside the vocabulary"),
        ({"logit_bias": {1: float("nan")}}, "from -100 to 100"),
        ({"min_tokens": 300}, "more than max_tokens"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "takes none"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(engine, options, message):
    with pytest.raises(OptionError, match=message) as caught:
        engine.submit("Hi", **options)
    assert caught.value.option == next(iter(options))


def sentencepiece_like():
    """With a space before each word, and a token for each byte that it lacks, as Gemma's and Llama 2's."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    model = models.BPE(
        {piece: at for at, piece in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True
    )
    inner = Tokenizer(model)
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    inner.decoder = decoders.Sequence([*steps])
    inner.add_special_tokens(pieces[:2])
    return inner


def test_other_tokenizers_are_followed_or_refused_by_name():
    def answer(tokenizer):
        def step(weights, cache, tokens, positions):
            return weights[tokens], cache

        # Its vocabulary is the smaller, as Gemma 3's is.
        model = StepModel(
            step, np.zeros((262, 262), "f"), (), context=32, tokenizer=tokenizer, stop_tokens=[1]
        )
        options = {"structured_outputs": {"regex": "a aé( b){2,3}"}, "temperature": 1.0, "seed": 0}
        return [each.text for each in generate(model, [0, 259], n=4, engine="xla", **options)]

    assert {*answer(sentencepiece_like())} == {"a aé b b", "a aé b b b"}
    with pytest.raises(OptionError, match="cannot read the model's tokenizer"):
        answer(Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))
