"""However a text is cut into pieces, it is parted in the same way."""

import json

import pytest

from jax_mpk.generation.output.channels import ChannelSplitter
from jax_mpk.generation.output.reasoning import ReasoningSplitter
from jax_mpk.generation.output.stop_strings import StopStrings
from jax_mpk.generation.output.tool_calls import ToolCallSplitter

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
PARSED = ("f", {"x": "é"})


def cuts_of(text):
    return [[text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]


def pushed(splitter, pieces):
    return zip(*(splitter.push(piece, at == len(pieces)) for at, piece in enumerate(pieces, 1)), strict=True)


@pytest.mark.parametrize(
    ("prompt_end", "text", "expected"),
    [
        ("", "<think>\na\n\nb\n</think>\n\n  c\n", ("a\n\nb", "  c\n")),
        ("", " \n[THINK]a[/THINK]b", ("a", "b")),
        ("", "<think>\n\n</think>\n\nb", ("", "b")),
        ("", "<think>a <</th [/THINK]</think>b</think>", ("a <</th [/THINK]", "b</think>")),
        ("", "<think>cut short\n</thi", ("cut short\n</thi", "")),
        ("", "\n a <think>b</think>", ("", "\n a <think>b</think>")),
        ("", "<thin", ("", "<thin")),
        ("", "", ("", "")),
        ("assistant\n<think>\n", "\na\n</think>\nb", ("a", "b")),
        ("<think>", "<think>a</think>b", ("a", "b")),
        ("<think>", "</think>b", ("", "b")),
        ("", "<|channel>thought\na\n<channel|>b", ("a", "b")),
        ("<|channel>thought\n<channel|>", "b", ("", "b")),
        ("[THINK]", "a", ("a", "")),
        ("<think>\n\n</think>\n\n", "b", ("", "b")),
    ],
)
def test_reasoning_is_parted_from_the_answer(prompt_end, text, expected):
    for pieces in cuts_of(text):
        assert tuple(map("".join, pushed(ReasoningSplitter(prompt_end), pieces))) == expected, pieces


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (CALL, "", [PARSED]),
        (f"Wait.\n\n{CALL}\n{CALL}\n", "Wait.", [PARSED, PARSED]),
        (f"{CALL}\nDone. ", "Done. ", [PARSED]),
        (CALL.removesuffix("</tool_call>"), "", [PARSED]),
        (CALL.replace("é", "</tool_call>"), "", [("f", {"x": "</tool_call>"})]),
        ('<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        ('<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', "", [("f", {"x": 1})]),
        (f'<tool_call>{{"name": "</tool_call>{CALL}', '<tool_call>{"name": "</tool_call>', [PARSED]),
        (f"Use <tool_call> so: {CALL}", "Use <tool_call> so:", [PARSED]),
    ],
)
def test_calls_are_taken_out_of_the_answer(text, content, calls):
    for pieces in cuts_of(text):
        contents, found = pushed(ToolCallSplitter(), pieces)
        assert "".join(contents) == content, pieces
        assert [(call.name, json.loads(call.arguments)) for some in found for call in some] == calls, pieces


@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool \n",
        "a\n<tool_call>{oops}</tool_call> b",
        '<tool_call>{"name": "f", "arguments": {"x": ',
        '<tool_call>["f"]</tool_call>',
        '<tool_call>{"name": 1, "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "parameters": {"x": 1}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
    ],
)
def test_what_is_not_a_call_stays_content(text):
    for pieces in cuts_of(text):
        contents, found = pushed(ToolCallSplitter(), pieces)
        assert "".join(contents) == text and not any(found), pieces


def test_only_what_could_be_a_marker_is_held_back():
    reasoning, tools = ReasoningSplitter(), ToolCallSplitter()
    assert [reasoning.push(piece) for piece in ("<think>a</", "b>")] == [("a", ""), ("</b>", "")]
    assert [tools.push(piece)[0] for piece in ("a <to", "p>", f"{CALL}b")] == ["a", " <top>", "b"]


ANALYSIS, FINAL, NEXT = (
    "<|channel|>analysis<|message|>",
    "<|channel|>final<|message|>",
    "<|end|><|start|>assistant",
)
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"


@pytest.mark.parametrize(
    ("text", "reasoning", "answer", "calls"),
    [
        (f"{ANALYSIS}a <|e\n{NEXT}{FINAL} b <", "a <|e\n", " b <", []),
        (f"{FINAL}b<|return|>", "", "b", []),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}<|chan", "a\nb", "", []),
        (f"{ANALYSIS}cut short<|en", "cut short<|en", "", []),
        (f'{ANALYSIS}a{NEXT}{TO_F}{{"x": "é"}}', "a", "", [PARSED]),
        (' to=functions.f<|channel|>commentary json<|message|>{"x":"é"}<|call|>', "", "", [PARSED]),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{TO_F}{{}}", "", "Wait.", [("f", {})]),
        (f'{TO_F}{{"x": ', "", '{"x": ', []),
        (f"{TO_F}[1]", "", "[1]", []),
        ("<|channel|>commentary to=python<|message|>print(1)", "print(1)", "", []),
        (" too <|plain", "", " too <|plain", []),
        ("", "", "", []),
    ],
)
def test_channels_are_parted(text, reasoning, answer, calls):
    for pieces in cuts_of(text):
        thoughts, answers, found = pushed(ChannelSplitter(takes_calls=True), pieces)
        assert ("".join(thoughts), "".join(answers)) == (reasoning, answer), pieces
        assert [(call.name, json.loads(call.arguments)) for some in found for call in some] == calls, pieces


def test_a_call_that_nobody_takes_is_the_answer():
    assert ChannelSplitter().push(f"{TO_F}{{}}", is_last=True) == ("", "{}", [])


ANALYSIS = "<|channel|>analysis<|message|>a.b<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("prompt_end", "stop", "kept", "cut"),
    [
        ("<think>\n", "\n\n", "a\n\nb\n</think>\n\nc", "\n\nd"),
        ("", "think", "<think>think</think>I ", "think so"),
        ("", ">b", "[THINK]a>b[/THINK]b", ""),
        ("", "a", "<think>a, cut short\n</thi", ""),
        ("", "\n", "", "\n"),
        ("", "th", "<", "this"),
        ("<think></think>", ".", "a", ".b"),
        ("<|start|>assistant", ".", f"{ANALYSIS}<|channel|>final<|message|>c", ".d"),
        ("<|start|>assistant", "a", f"{ANALYSIS}<|channel|>final<|message|>c<|end|><|start|>as", ""),
        ("<|start|>assistant", ".", f'{ANALYSIS} to=functions.f<|message|>{{"x": 1.5}}', ""),
    ],
)
def test_stop_strings_are_sought_in_the_answer_alone(prompt_end, stop, kept, cut):
    for pieces in cuts_of(kept + cut):
        strings, shown = StopStrings(stop), ""
        strings.skip_reasoning(prompt_end)
        for at, piece in enumerate(pieces, 1):
            shown += strings.push(piece, at == len(pieces))
        assert (shown, strings.is_found) == (kept, bool(cut)), pieces
