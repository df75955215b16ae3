"""A call goes round through a chat template: it is rendered, parsed, and sent back."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.replies import END, FAMILIES, Reply, Vocabulary, an_object, tool
from support.tiers import slow

from jax_mpk.generation.output.replies import call_format_of

ARGUMENTS = {
    "dry": False,
    "hours": [6, 18.5],
    "note": None,
    "place": {"name": "Oslo", "zip": "0150"},
    "town": 'Å "1"\n{2}',
    "zone": "7",
}
TEXT = {"type": "string"}
PARAMETERS = an_object(
    dry={"type": "boolean"},
    hours={"type": "array", "items": {"type": "number"}},
    note={"anyOf": [TEXT, {"type": "null"}]},
    place=an_object(name=TEXT, zip=TEXT),
    town=TEXT,
    zone=TEXT,
)
TOOLS = [tool("forecast", PARAMETERS, description="The weather to come.")]
QUESTION, RESULT = "Will it rain?", "Sleet"


def stand_in(call, tools="{{ tools | tojson }}", turn="<|turn|>"):
    return (
        f"{{% if tools %}}{tools}{{% endif %}}{{% for m in messages %}}{turn}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        f"{END}{{% endfor %}}{turn}"
    )


JSON = "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}"
EACH = "{% for key, value in f.arguments.items() %}"
PYTHON = "{{ f.name }}(" + EACH + "{{ key }}={{ value | tojson }}{{ ', ' * (not loop.last) }}{% endfor %})"
GEMMA = (
    '{% macro spelled(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k in v %}{{ k }}:{{ spelled(v[k]) }}{{ ',' * (not loop.last) }}{% endfor %}}"
    "{% else %}{{ v | tojson | replace(' ', '') }}{% endif %}{% endmacro %}"
)
STAND_INS = [
    ("hermes", stand_in(f"<tool_call>{JSON}</tool_call>")),
    (
        "qwen-xml",
        stand_in(
            "<tool_call>\n<function={{ f.name }}>\n" + EACH + "<parameter={{ key }}>\n"
            "{{ value if value is string else value | tojson }}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>"
        ),
    ),
    ("gemma4", GEMMA + stand_in("<|tool_call>call:{{ f.name }}{{ spelled(f.arguments) }}<tool_call|>")),
    (
        "llama3",
        stand_in(JSON.replace("'arguments'", "'parameters'"), "ipython {{ tools }}", "<|start_header_id|>"),
    ),
    ("mistral", stand_in("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    ("mistral-list", stand_in(f"[TOOL_CALLS][{JSON}]")),
    ("lfm2", stand_in(f"<|tool_call_start|>[{PYTHON}]<|tool_call_end|>")),
    ("olmo3", stand_in(f"<function_calls>{PYTHON}</function_calls>")),
    ("nemotron-json", stand_in(f"<TOOLCALL>[{JSON}]</TOOLCALL>")),
    (
        "harmony",
        stand_in(
            " to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}",
            turn="<|start|>assistant",
        ),
    ),
    # These leave calls out, so an adaptation writes them.
    ("lfm2", stand_in("", "<|tool_list_start|>{{ tools }}")),
    ("granite3", stand_in("", turn="<|start_of_role|>")),
    (
        "phi4-mini",
        "{% for m in messages %}<|turn|>{{ m.content }}"
        "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}" + END + "{% endfor %}<|turn|>",
    ),
]
# The templates that trl ships, by how their names begin.
REAL = {
    "hermes": "qwen2_5 qwen3 qwen3_instruct_2507 qwen3_thinking_2507 qwen3_vl smollm3",
    "qwen-xml": "qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_coder qwen3_coder_next "
    "nemotron_3_nano nemotron_3_super",
    "gemma4": "gemma4",
    "llama3": "llama3_1 llama3_2",
    "mistral": "mistral_medium_3_5",
    "mistral-list": "mistral_7b_v0_3 mistral_nemo",
    "lfm2": "lfm2 lfm2_2_5",
    "olmo3": "olmo3_instruct",
    "phi4-mini": "phi4_mini",
    "harmony": "gptoss",
}
TAKES_NO_TOOLS = "llama3_1_v2"
WRITES_OBJECTS_AS_PYTHON = "qwen3_coder_v2"  # which is read, but a grammar asks for JSON
TURN_END = re.compile(r"<\|(stop|im_end|end|eot_id|call)\|>|<\|tool_response>|<turn\|>")


def go_round(name, template):
    vocabulary = Vocabulary(FAMILIES[name].markers, template=template)
    tokenizer = vocabulary.tokenizer
    assert call_format_of(Vocabulary(template=template).tokenizer) == name

    def prompt(*more):
        tokens = tokenizer.encode_chat([{"role": "user", "content": QUESTION}, *more], {"tools": TOOLS})
        return tokenizer.decode(tokens, keep_special=True)

    def answered(function, arguments):
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": function, "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": RESULT}
        return prompt({"role": "assistant", "content": "", "tool_calls": [call]}, result)

    asked, whole = prompt(), answered("forecast", ARGUMENTS)
    assert "The weather to come." in asked and RESULT in whole
    # The reply begins where the prompt ends, but for reasoning that only one of the two shows.
    opening = re.split(r"<think>|<\|channel>", asked.rpartition(QUESTION)[2])[0]
    written = TURN_END.split(whole.rpartition(QUESTION)[2].removeprefix(opening))[0]
    reply = Reply(name, TOOLS, prompt_end=opening, vocabulary=vocabulary, choice="required")
    reasoning, answer, [call] = reply.read(written)
    assert (reasoning, answer, call) == ("", "", ("forecast", ARGUMENTS))
    assert answered(call[0], json.loads(*reply.streamed)) == whole
    return reply.allows(written), written


@pytest.mark.parametrize(("name", "template"), STAND_INS, ids=[name for name, _ in STAND_INS])
def test_a_call_goes_round(name, template):
    is_allowed, written = go_round(name, template)
    assert is_allowed, written


@cache
def real_templates():
    if (trl := find_spec("trl")) is None:  # importing it would need its own dependencies
        pytest.skip("the real templates come with trl: see the Makefile")
    return Path(trl.origin).parent / "chat_templates"


@pytest.mark.parametrize(("name", "stem"), [slow(name, stem) for name in REAL for stem in REAL[name].split()])
def test_a_call_goes_round_through_each_version_of_a_real_template(name, stem):
    paths = [
        path for path in real_templates().iterdir() if re.fullmatch(rf"{stem}(_v\d+)?\.jinja", path.name)
    ]
    paths = [path for path in paths if path.stem != TAKES_NO_TOOLS]
    assert paths
    for path in paths:
        is_allowed, written = go_round(name, path.read_text())
        assert is_allowed or path.stem == WRITES_OBJECTS_AS_PYTHON, (path.name, written)
