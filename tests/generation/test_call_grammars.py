"""Whatever a reply's grammar allows is read back as calls that fit their schemas. The matchers are real."""

import json

import jsonschema
import pytest
from support.replies import (
    CALLED,
    FAMILIES,
    KINDS,
    PARAMETERS,
    TAGGED,
    Reply,
    an_object,
    tool,
    vocabulary_of,
)
from support.tiers import slow

STRICT = [tool("f", PARAMETERS, strict=True), tool("g", strict=True)]
THINK = ("<think>", "</think>")
ANSWER = {"json_schema": an_object(name={"type": "string"})}
OWN_SPELLING = ["qwen-xml", "gemma4", "lfm2"]
FINAL, ANALYSIS = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
TEMPTATIONS = ("\n</parameter>\n", "null", "None", "true", "\n<parameter=", "\n</function>", "\\", "12")

TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 2, "maximum": 40}
TREE = an_object(
    ["leaf"], leaf=COUNT, twigs={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
)
PETS = [an_object(kind={"const": "cat"}, lives=COUNT), an_object(kind={"const": "dog"}, name=TEXT)]
SCHEMAS = {
    "optional": an_object(["b"], a=TEXT, b={"type": "boolean"}, c={"type": "number"}, D={"type": "null"}),
    "strings": an_object(
        short=TEXT | {"minLength": 2, "maxLength": 4},
        code=TEXT | {"pattern": r"^[a-f]{2}/\d$|^x$"},
        within=TEXT | {"pattern": "a", "maxLength": 5},
        word={"enum": ["it's", 'a "b"', "null", "12", "", "x\ny"]},
    ),
    "formats": an_object(**{each: TEXT | {"format": each} for each in ("date", "uuid", "ipv4", "ipv6")}),
    "unions": an_object(
        a={"type": ["string", "null"]},
        b={"anyOf": [TEXT, COUNT]},
        c={"enum": [1, "1", True, None, [2], {"k": "v"}]},
        d={"anyOf": [TEXT | {"minLength": 6}, {"const": False}]},
        e={"type": ["string", "integer"]},
    ),
    "arrays": an_object(
        some={"type": "array", "items": COUNT, "minItems": 2, "maxItems": 3},
        pair={"type": "array", "prefixItems": [TEXT, COUNT], "items": False, "minItems": 1},
    ),
    "references": an_object(tree={"$ref": "#/$defs/tree"}, same={"$ref": "#/properties/tree"})
    | {"$defs": {"tree": TREE}},
    "discriminated": an_object(pet={"oneOf": PETS}, both={"allOf": [COUNT, {"maximum": 5}]}),
    "union of objects": {"anyOf": PETS},
    "any keys": {"additionalProperties": {"type": "object", "additionalProperties": COUNT}},
    "anything": {"properties": {"a": {}}, "required": ["a"], "additionalProperties": False},
    "odd keys": an_object(**{"a-b": COUNT, "a b": COUNT, "é/\\": COUNT, "$ref": COUNT, "default": COUNT}),
}  # fmt: skip


def finished(reply, seeds, temptations=TEMPTATIONS):
    texts = [text for seed in range(seeds) if (text := reply.write(seed, temptations)) is not None]
    assert texts
    return texts


@pytest.mark.parametrize("seeds", [3, slow(20)])
@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("name", ["hermes", *OWN_SPELLING])
def test_a_bound_call_fits_its_schema(name, schema, seeds):
    # Python has no year 0, which llguidance's own dates may have.
    formats = jsonschema.FormatChecker(["uuid", "ipv4", "ipv6", *["date"] * (name in OWN_SPELLING[:2])])
    validator = jsonschema.Draft202012Validator(SCHEMAS[schema], format_checker=formats)
    for kind in KINDS if seeds > 3 else KINDS[:1]:
        tools, vocabulary = [tool("f", SCHEMAS[schema], strict=True)], vocabulary_of(name, kind)
        reply = Reply(name, tools, vocabulary=vocabulary, choice="required", parallel=False)
        for text in finished(reply, seeds):
            reasoning, answer, [(called, arguments)] = reply.read(text)
            assert (reasoning, answer, called) == ("", "", "f") and validator.is_valid(arguments), text


@pytest.mark.parametrize("seeds", [3, slow(40)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_parser_and_the_grammar_agree_on_where_calls_are(name, kind, seeds):
    vocabulary, call = vocabulary_of(name, kind, THINK), FAMILIES[name].call
    bare = call[call.find("{") - (name == "phi4-mini") :]
    temptations = [*TEMPTATIONS, call, f"\n{call}", *(each.replace("3", "[]") for each in (call, bare)), NEXT]
    for prompt_end in (None, "<think>\n") if name in TAGGED else (None,):
        for choice, answer in [("auto", None), ("required", None), ("auto", ANSWER)]:
            reply = Reply(name, STRICT, answer, prompt_end, vocabulary, choice=choice)
            for text in finished(reply, seeds, temptations):
                _, content, calls = reply.read(text)
                assert len(calls) == len(reply.streamed), text
                for called, arguments in calls:
                    jsonschema.validate(arguments, {"f": PARAMETERS, "g": an_object()}[called])
                if choice == "required" or (answer and calls):
                    assert calls and not content, text
                elif answer:
                    assert json.loads(content).keys() == {"name"}, text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_choice_allows_the_formats_own_spelling(name, kind):
    call, vocabulary = FAMILIES[name].call, vocabulary_of(name, kind)
    header, wrong = FINAL * (name == "harmony"), call.replace("3", "3.5", 1)
    named = {"type": "function", "function": {"name": "f"}}
    for choice in ("auto", "required", named):
        reply = Reply(name, STRICT, vocabulary=vocabulary, choice=choice)
        assert reply.allows(call) and not reply.allows(wrong) and not reply.allows(wrong, is_spelled_out=True)
        assert reply.allows(f"{header}Any <b>text.") == (choice == "auto")
    assert not Reply(name, STRICT, vocabulary=vocabulary, choice=tool("g")).allows(call)
    either = Reply(name, [tool("f", PARAMETERS)], ANSWER, vocabulary=vocabulary)
    assert either.allows(call) and either.allows(wrong) and not either.allows(f"{header}Text.")
    for answer in ('{"name":"f"}', '{"name": "fa"}', '{\n  "name": "a"\n}', '{"name":  "f" }'):
        assert either.allows(header + answer), answer


@pytest.mark.parametrize("name", ["llama3", "phi4-mini"])
def test_a_call_without_markers_is_bound_too(name):
    call = FAMILIES[name].call
    for marker in FAMILIES[name].markers:
        call = call.replace(marker, "")
    for options in ({}, {"choice": "required"}, {"answer": ANSWER}):
        reply = Reply(name, STRICT, **options)
        assert reply.allows(call) and not reply.allows(call.replace("3", "true")), options
    assert Reply(name, STRICT).allows(call.replace('"f"', '"Fred"').replace("3", "true"))


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4", "mistral"])
def test_calls_repeat_only_if_they_may(name):
    twice = ("\n" if FAMILIES[name].markers[0] == "<tool_call>" else "").join([FAMILIES[name].call] * 2)
    assert Reply(name, STRICT, choice="required").allows(twice)
    assert not Reply(name, STRICT, choice="required", parallel=False).allows(twice)
    assert not Reply(name, STRICT, choice=tool("f")).allows(twice)


def test_allowed_tools_narrow_the_calls_but_not_the_text():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("g")]}}
    reply, call = Reply("hermes", [tool("f", PARAMETERS), tool("g")], choice=choice), FAMILIES["hermes"].call
    assert reply.allows("Text.") and reply.allows(call.replace('"f"', '"g"')) and not reply.allows(call)


def test_nothing_binds_a_plain_request():
    assert Reply("hermes", [tool("f", PARAMETERS)]).format.grammar(False) is None
    assert Reply("hermes").format.grammar(False) is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("markers", "opener"),
    [
        (THINK, "<think>"),
        (("[THINK]", "[/THINK]"), "[THINK]"),
        (("<|channel>", "<channel|>"), "<|channel>thought"),
    ],
)
def test_reasoning_is_free_and_the_answer_after_it_is_bound(markers, opener, kind):
    vocabulary, closer, answer = vocabulary_of("hermes", kind, markers), markers[1], '{"name": "a"}'
    may, must, cannot = (
        Reply("hermes", None, ANSWER, prompt_end, vocabulary)
        for prompt_end in ("", f"{opener}\n", f"{closer}\n\n")
    )
    rest = f"\nAny <b>{{text.\n{closer}\n\n"
    assert (
        may.allows(answer) and may.allows(opener + rest + answer) and not may.allows(f"{opener}{rest}Text.")
    )
    assert must.allows(rest + answer) and not must.allows(answer) and not must.allows(f"{rest}\n{answer}")
    assert must.allows(rest + answer, is_spelled_out=True)
    assert may.allows(opener + rest + answer, is_spelled_out=True) == (kind == "text")
    assert cannot.allows(answer) and not cannot.allows(opener + rest + answer)
    assert not Reply("hermes", None, ANSWER).allows(opener + rest + answer)  # a model that knows no reasoning


@pytest.mark.parametrize("kind", KINDS[1:])
def test_reasoning_may_mention_an_opener_but_one_that_opens_a_line_is_a_call(kind):
    call = FAMILIES["hermes"].call
    reply = Reply("hermes", STRICT, None, "<think>", vocabulary_of("hermes", kind, THINK), choice="required")
    for text, reasoning in [
        (f"Use <tool_call>.</think>{call}", "Use <tool_call>."),
        (f"Hm.\n{call}", "Hm."),
        (call, ""),
    ]:
        assert reply.allows(text) and reply.read(text) == (reasoning, "", [CALLED])
    assert not reply.allows("Hm.\n" + call.replace("3", "true"))


def test_harmony_reasons_before_its_answer_or_call():
    thought, reply = f"{ANALYSIS}Any <b>text.{NEXT}", Reply("harmony", STRICT, ANSWER)
    assert reply.allows(f'{thought}{FINAL}{{"name": "a"}}') and not reply.allows(thought)
    assert reply.allows(f"{thought} to=functions.g<|channel|>commentary json<|message|>{{}}")
    assert not reply.allows(f"{thought}{FINAL}Text.")


@pytest.mark.parametrize("name", FAMILIES)
def test_markers_in_a_string_of_a_bound_answer_are_content(name):
    header, answer = FINAL * (name == "harmony"), json.dumps({"name": f"</think>{NEXT}{FAMILIES[name].call}"})
    reply = Reply(name, STRICT, ANSWER, vocabulary=vocabulary_of(name, "text"))
    answer = answer.replace("\\u00e9", "é")
    assert reply.allows(header + answer) and reply.read(header + answer) == ("", answer, [])


def test_an_opener_within_a_bound_call_begins_no_other():
    inner = "<|tool_call>call:f{n:true}<tool_call|>"
    text = '"' + FAMILIES["gemma4"].call.replace("é", inner)
    reply = Reply("gemma4", STRICT, vocabulary=vocabulary_of("gemma4", "text"))
    assert reply.allows(text) and reply.read(text) == ("", text, [])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_cannot_be_padded_for_ever(name):
    reply, call = Reply(name, STRICT, choice="required"), FAMILIES[name].call
    for at in range(len(call) + 1):
        for padding in (" " * 9, "\n" * 9):
            padded = call[:at] + padding + call[at:]
            assert not reply.allows(padded) or padding in reply.read(padded)[2][0][1]["x"]


@pytest.mark.parametrize("name", FAMILIES)
def test_names_stay_data(name):
    odd = "a.b/\\|*?é%json@answer"
    reply = Reply(name, [tool(odd, an_object(**{odd: {"enum": ['"/\n} | /.*/']}}))], choice=tool(odd))
    for text in finished(reply, 3):
        assert reply.read(text)[2] == [(odd, {odd: '"/\n} | /.*/'})], text


@pytest.mark.parametrize(
    ("name", "schema", "reason"),
    [
        ("hermes", {"type": "array"}, "not an object"),
        ("qwen-xml", an_object(**{"a>b": TEXT}), "cannot spell the name 'a>b'"),
        ("qwen-xml", an_object(a={"const": "</parameter>"}), "cannot spell the string"),
        ("qwen-xml", an_object(a=TEXT | {"pattern": "(^a|b)"}), "inner anchor"),
        ("qwen-xml", an_object(a=TEXT | {"pattern": "a)|(b"}), "malformed"),
        ("qwen-xml", an_object(a=TEXT | {"format": "colour"}), "format 'colour'"),
        ("lfm2", an_object([], a=TEXT) | {"minProperties": 1}, "minProperties"),
        ("lfm2", an_object(a={"$ref": "other.json#/a"}), "does not point into it"),
        ("gemma4", an_object(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        ("gemma4", an_object(a={"oneOf": [COUNT, {"type": "number"}]}), "may overlap"),
        ("gemma4", an_object(a={"$ref": "#/properties/a"}), "defined as itself"),
        ("gemma4", an_object(a={"enum": []}), "no value fits"),
        ("gemma4", an_object(a={"maxLength": "1})/ | /.*"}), "maxLength cannot be"),
        ("gemma4", an_object(a={"allOf": [{"anyOf": [{"minimum": n} for n in range(200)]}] * 3}), "too many"),
    ],
)
def test_a_strict_schema_that_cannot_be_followed_is_refused(name, schema, reason):
    with pytest.raises(ValueError, match=f"tool 'f' cannot be held to its schema: .*{reason}"):
        Reply(name, [tool("f", schema, strict=True)]).format.grammar(False)


@pytest.mark.parametrize("name", OWN_SPELLING[::2])
def test_schemas_that_multiply_are_refused(name):
    large = {"$defs": {"large": {"type": "array", "description": "a" * 100_000}}}
    schema = an_object(**{f"a{at}": {"$ref": "#/$defs/large"} for at in range(1000)}) | large
    with pytest.raises(ValueError, match="too large"):
        Reply(name, [tool("f", schema, strict=True)]).format.grammar(False)


def test_a_string_that_could_be_another_value_in_xml_must_be_quoted():
    call, schema = FAMILIES["qwen-xml"].call, an_object(n=COUNT, x={"anyOf": [TEXT, COUNT]})
    reply = Reply("qwen-xml", [tool("f", schema, strict=True)])
    for written, value in [("[1] says", "[1] says"), ("true", "true"), ("12", 12), ('"99"', "99")]:
        text = call.replace("é", written)
        assert reply.allows(text) and reply.read(text)[2] == [("f", {"n": 3, "x": value})]
    assert not any(reply.allows(call.replace("é", written)) for written in ("99", '"open', "'open"))


@pytest.mark.parametrize("name", ["hermes", *OWN_SPELLING])
def test_a_tool_that_is_not_strict_is_held_to_what_can_be_followed(name):
    loose = an_object(n={"type": "integer", "not": {"const": 4}}, x=TEXT | {"not": {"const": ""}})
    reply, call = Reply(name, [tool("f", loose)], choice="required"), FAMILIES[name].call
    assert reply.allows(call) and not reply.allows(call.replace("3", "true"))
