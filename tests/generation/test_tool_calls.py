"""Each format's calls are read as models write them, however the text is cut into pieces."""

import json
import random

import pytest
from support.replies import CALLED, FAMILIES, PARAMETERS, TAGGED, Reply, an_object, tool, vocabulary_of

from jax_mpk.generation.output.cursor import Cursor
from jax_mpk.generation.output.replies import CALL_FORMATS, ReplyFormat, Tools, call_format_of

TOOLS = [tool("f", PARAMETERS), tool("g")]
HERMES = FAMILIES["hermes"].call
TYPED = an_object(
    text={"type": "string"},
    count={"$ref": "#/$defs/count"},
    flag={"type": "boolean"},
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    mixed={"type": ["string", "array"]},
    items={"type": "array"},
) | {"$defs": {"count": {"type": "integer"}}}


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def test_every_format_has_a_family_here():
    assert set(FAMILIES) == set(CALL_FORMATS)


@pytest.mark.parametrize("name", TAGGED)
def test_calls_are_taken_out_of_the_answer(name):
    reply, call = Reply(name, TOOLS), FAMILIES[name].call
    assert reply.read(call) == ("", "", [CALLED])
    assert reply.streamed == ['{"n": 3, "x": "é"}']
    assert reply.read(f"<think>Hm.</think>Wait.\n\n{call}\n{call}\n") == ("Hm.", "Wait.", [CALLED] * 2)
    assert reply.read(f"{call} Done. ") == ("", "Done. ", [CALLED])
    assert reply.read(HERMES) == ("", "", [CALLED])
    assert Reply(name, TOOLS, parallel=False).read(call + call.replace("3", "4")) == ("", "", [CALLED])
    assert Reply(name).read(call) == ("", call, [])


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("hermes", HERMES.removesuffix("}\n</tool_call>"), [CALLED]),
        ("hermes", HERMES.replace("}}", "}"), [CALLED]),
        ("hermes", HERMES.replace("é", "</tool_call>\n\t"), [("f", {"n": 3, "x": "</tool_call>\n\t"})]),
        (
            "hermes",
            HERMES.replace("é", r"\d\u00e9\ud83d\ude00\ud83d\u12"),
            [("f", {"n": 3, "x": "\\dé😀\ud83d\\u12"})],
        ),
        ("hermes", '<tool_call>{"name": "unheard_of"}</tool_call>', [("unheard_of", {})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', [("f", {"n": 1})]),
        ("hermes", '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', [("f", {"n": 1})]),
        (
            "hermes",
            "<tool_call>{'name': 'f', 'parameters': {'a': [None, True,],}}",
            [("f", {"a": [None, True]})],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": "3", "x": 4}}', [("f", {"n": 3, "x": "4"})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": "few"}}', [("f", {"n": "few"})]),
        ("qwen-xml", FAMILIES["qwen-xml"].call.replace("</parameter>\n", ""), [CALLED]),
        ("qwen-xml", FAMILIES["qwen-xml"].call.replace("\n", ""), [CALLED]),
        ("qwen-xml", FAMILIES["qwen-xml"].call.replace("</function>\n", ""), [CALLED]),
        ("qwen-xml", FAMILIES["qwen-xml"].call.removesuffix("\n</tool_call>"), [CALLED]),
        ("qwen-xml", FAMILIES["qwen-xml"].call.removeprefix("<tool_call>"), [CALLED]),
        (
            "gemma4",
            '<|tool_call>call:f{ a b: {<|"|>k:<|"|>:None}, x:<|"|>"\\n}<|"|>}',
            [("f", {"a b": {"k:": None}, "x": '"\\n}'})],
        ),
        ("llama3", ' {"name": "f", "parameters": {"n": 3, "x": "é"}}; {"name": "g"}', [CALLED, ("g", {})]),
        ("llama3", '{"type": "function", "name": "g", "parameters": {}}', [("g", {})]),
        ("mistral", "[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]g{}", [("g", {})] * 2),
        ("mistral", FAMILIES["mistral-list"].call, [CALLED]),
        ("granite3", '<tool_call>[\n {"name": "g", "arguments": {}},\n {"name": "g"}\n]', [("g", {})] * 2),
        ("phi4-mini", 'functools[{"name": "g", "arguments": {}}]', [("g", {})]),
        ("phi4-mini", '[{"name": "g", "arguments": {}}]', [("g", {})]),
        (
            "lfm2",
            "<|tool_call_start|>[f(x='it's', t=(1, -2.5e3)), a.b()]",
            [("f", {"x": "it's", "t": [1, -2500]}), ("a.b", {})],
        ),
        (
            "olmo3",
            '<function_calls>f(x="""a\n"b" c""")\ng()\n</function_calls>',
            [("f", {"x": 'a\n"b" c'}), ("g", {})],
        ),
        (
            "harmony",
            " to=functions.f<|channel|>commentary json<|message|>\n{'n': 3, 'x': 'é'}\n<|call|>",
            [CALLED],
        ),
    ],
)
def test_what_models_get_wrong_is_forgiven(name, text, calls):
    assert Reply(name, TOOLS).read(text) == ("", "", calls)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "12", "12"),
        ("text", "null", "null"),
        ("text", '\n "a" \\n\n', '\n "a" \\n\n'),
        ("text", "", ""),
        ("text", "Close with </parameter>, <tool_call>.", "Close with </parameter>, <tool_call>."),
        ("count", " 12 ", 12),
        ("count", "a dozen", "a dozen"),
        ("flag", "True", True),
        ("maybe", "None", None),
        ("maybe", "None left", "None left"),
        ("mixed", "[1]", [1]),
        ("mixed", "[1] says", "[1] says"),
        ("mixed", "12", "12"),
        ("items", '[\'a\', {"b": "</parameter>"}]', ["a", {"b": "</parameter>"}]),
        ("unlisted", "1.5", 1.5),
    ],
)
def test_the_schema_types_a_value_in_xml(key, written, value):
    schema = TYPED | {"additionalProperties": True}
    assert Reply("qwen-xml", [tool("f", schema)]).read(xml(**{key: written}))[2] == [("f", {key: value})]


@pytest.mark.parametrize(
    "schema", [{"properties": 5}, {"properties": {"n": {"$ref": "#/properties/n"}}}, {"type": "array"}]
)
def test_a_malformed_schema_does_not_stop_a_call(schema):
    assert Reply("qwen-xml", [tool("f", schema)]).read(xml(n=3))[2] == [("f", {"n": 3})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", " a < b <tool \n"),
        ("hermes", "a\n<tool_call>{oops}</tool_call> b"),
        ("hermes", '<tool_call>["f"]</tool_call>'),
        ("hermes", '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "input": {"x": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("qwen-xml", "Write <function=name> or <function=f> to call."),
        ("gemma4", "<|tool_call>call me{}"),
        ("llama3", '{"name": "Fred", "parameters": {}}'),
        ("llama3", '{"name": "f", "age": 3}'),
        ("llama3", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS]I cannot {say}."),
        ("phi4-mini", "import functools\n[1]"),
        ("lfm2", "<|tool_call_start|>no call (really)"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    reply = Reply(name, TOOLS)
    assert reply.read(text) == ("", text, []) and not reply.streamed


def test_a_key_that_a_pattern_may_describe_keeps_its_type():
    schema = {"patternProperties": {"^x": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
    assert Reply("hermes", [tool("f", schema)]).read(HERMES.replace("é", "4"))[2] == [
        ("f", {"n": 3, "x": "4"})
    ]


def test_a_call_is_found_after_an_opener_that_began_none():
    reply = Reply("hermes", TOOLS)
    for start in ('<tool_call>{"name": "</tool_call>', "Use <tool_call> so:"):
        assert reply.read(start + HERMES) == ("", start, [CALLED])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_breaks_off_is_content_and_its_json_stays_open(name):
    reply, call = Reply(name, TOOLS), FAMILIES[name].call
    start = call.find("{") if name == "harmony" else 0
    for end in range(start, call.index("é") + 2):
        assert reply.read(call[:end]) == ("", call[start:end], [])
    assert reply.streamed == ['{"n": 3, "x": "é']


@pytest.mark.parametrize("value", ["NaN", "[" * 2000])
def test_a_call_that_turns_out_malformed_is_content(value):
    reply, broken = Reply("hermes", TOOLS, parallel=False), HERMES.replace("3", value)
    assert reply.read(f"{broken}\n{HERMES}") == ("", broken, [CALLED])


@pytest.mark.parametrize("name", TAGGED)
def test_calls_within_reasoning_count_if_the_reply_ends_with_them(name):
    reply, call = Reply(name, TOOLS, prompt_end="<think>\n"), FAMILIES[name].call
    assert reply.read(f"Hm.\n{call}\n{call}") == ("Hm.", "", [CALLED] * 2)
    assert reply.read(f"Hm. {call}\n</think>\n") == ("Hm. ", "", [CALLED])
    assert reply.read(f"Say {call}. Yes.</think>{call}") == (f"Say {call}. Yes.", "", [CALLED])
    broken = call[: call.index("é") + 1]
    assert reply.read(f"{broken}\n</think>No.") == (broken, "No.", [])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_long_string_streams_and_is_read_once(name, monkeypatch):
    before, after = FAMILIES[name].call.split("é")
    splitter, copied, between = Reply(name, TOOLS).format.splitter(), [], Cursor.between
    monkeypatch.setattr(Cursor, "between", lambda *args: copied.append(between(*args)) or copied[-1])
    assert splitter.push(f"{before}A ").calls == [(0, "f", '{"n": 3, "x": "A ')]
    for _ in range(500):
        assert splitter.push("word ").calls == [(0, None, "word ")]
    assert splitter.push(after, is_last=True) == ("", "", [(0, None, '"}')])
    assert sum(map(len, copied)) < 2 * 2500


@pytest.mark.parametrize("name", FAMILIES)
def test_a_damaged_reply_is_read_the_same_however_it_is_cut(name):
    rng, call = random.Random(name), FAMILIES[name].call
    scraps = [
        *FAMILIES[name].markers,
        *"\"'\\{}[](),:\n <",
        "</think>",
        "<think>",
        "\\u",
        "null",
        "</parameter>",
    ]
    for _ in range(25):
        text = f"{call}\n{call}"
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(scraps) + text[at + rng.randint(0, 3) :]
        for _, arguments in Reply(name, TOOLS).read(rng.choice(["", "<think>"]) + text)[2]:
            assert isinstance(arguments, dict) and json.dumps(arguments, allow_nan=False)


@pytest.mark.parametrize("name", sorted({*FAMILIES} - {"qwen-xml"}))
def test_the_tokens_tell_the_format_where_the_template_does_not(name):
    assert call_format_of(vocabulary_of(name).tokenizer) == name
    assert call_format_of(vocabulary_of(name, "text").tokenizer) == "hermes"


@pytest.mark.parametrize(
    ("name", "marker"), [("gemma4", "<|tool_response>"), ("llama3", "<|eom_id|>"), ("harmony", "<|call|>")]
)
def test_a_reply_ends_where_the_model_awaits_a_result(name, marker):
    vocabulary = vocabulary_of(name)
    found = ReplyFormat(vocabulary.tokenizer, FAMILIES[name].prompt_end, Tools(TOOLS))
    assert found.stop_tokens == {vocabulary.inner.token_to_id(marker)}
    assert not Reply(name, TOOLS, vocabulary=vocabulary_of(name, "text")).format.stop_tokens


@pytest.mark.parametrize(
    ("definitions", "options", "cause"),
    [
        ([], {}, "empty"),
        ("f", {}, "must be a list"),
        ([{"type": "web_search"}], {}, r"tools\[0\] must be"),
        ([tool("f"), tool("")], {}, r"tools\[1\] needs a function with a name"),
        ([tool("f", [])], {}, "must be a JSON schema"),
        ([tool("f", strict="yes")], {}, "true or false"),
        ([tool("f"), tool("f", PARAMETERS)], {}, "an earlier tool"),
        (TOOLS, {"choice": "any"}, "tool_choice cannot be used: it must be"),
        (TOOLS, {"choice": tool("h")}, "'h', which is not among"),
        (TOOLS, {"format": "yaml"}, "not one of hermes"),
    ],
)
def test_tools_check_themselves(definitions, options, cause):
    with pytest.raises(ValueError, match=cause):
        Tools(definitions, **options)
