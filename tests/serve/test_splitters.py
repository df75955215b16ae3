"""However a text is cut into pieces, it is parted in the same way."""

import pytest
from support.replies import Reply, tool

from jax_mpk.generation.output.stop_strings import StopStrings

TOOLS = [tool("f")]
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
PARSED = ("f", {"x": "é"})


def cuts_of(text):
    return [[text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]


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
    for tools in (None, TOOLS):
        assert Reply("hermes", tools, prompt_end=prompt_end).read(text) == (*expected, [])


def test_only_what_could_be_a_marker_is_held_back():
    reasoning, tools = Reply("hermes").format.splitter(), Reply("hermes", TOOLS).format.splitter()
    assert [reasoning.push(piece).reasoning for piece in ("<think>a</", "b>")] == ["a", "</b>"]
    assert [tools.push(piece).answer for piece in ("a <to", "p>", f"{CALL}b")] == ["a", " <top>", "b"]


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
    assert Reply("harmony", TOOLS).read(text) == (reasoning, answer, calls)


def test_a_call_that_nobody_takes_is_the_answer():
    assert Reply("harmony").read(f"{TO_F}{{}}") == ("", "{}", [])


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
        ("", "\n", f"a\n{CALL}\nb", "\nc"),
        ("<|start|>assistant", ".", f"{ANALYSIS}<|channel|>final<|message|>c", ".d"),
        ("<|start|>assistant", "a", f"{ANALYSIS}<|channel|>final<|message|>c<|end|><|start|>as", ""),
        ("<|start|>assistant", ".", f'{ANALYSIS} to=functions.f<|message|>{{"x": 1.5}}', ""),
    ],
)
def test_stop_strings_are_sought_in_the_answer_alone(prompt_end, stop, kept, cut):
    reply = Reply("harmony" if prompt_end.endswith("assistant") else "hermes", TOOLS, prompt_end=prompt_end)
    for pieces in cuts_of(kept + cut):
        strings, shown = StopStrings(stop), ""
        strings.search_only_answer(reply.format.splitter())
        for at, piece in enumerate(pieces, 1):
            shown += strings.push(piece, at == len(pieces))
        assert (shown, bool(strings.found)) == (kept, bool(cut)), pieces


def test_a_stop_string_does_not_hold_a_call_back():
    strings, start = StopStrings("x"), CALL[: CALL.index("é")]
    strings.search_only_answer(Reply("hermes", TOOLS).format.splitter())
    assert strings.push(start) == start
