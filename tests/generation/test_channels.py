"""A conversation with a model that writes in channels, as gpt-oss does."""

import pytest
from tiny_checkpoints import write_scripted
from typer.testing import CliRunner

from jax_mpk.cli import app
from jax_mpk.generation import Chat, generate
from jax_mpk.models import load

REPLY = [
    "<|channel|>analysis<|message|>",
    "Hm.<|e",
    "nd|><|start|>assistant<|channel|>final<|message|>Fo",
    "ur <",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("channels"), ["assistant", *REPLY, "<|end|>"])
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}<|start|>{{ message.content }}<|end|>{% endfor %}<|start|>assistant"
    )
    return folder


def test_a_chat_keeps_the_answer_alone(folder):
    chat, answer, reasoning = Chat(load(folder), engine="xla", max_tokens=9, capacity=256), [], []
    reply = chat.send("2 + 2?", on_text=answer.append, on_reasoning=reasoning.append)
    assert (reply.reasoning, reply.text) == ("".join(reasoning), "".join(answer)) == ("Hm.", "Four <")
    assert chat.messages[-1] == {"role": "assistant", "content": "Four <"}


def test_a_stop_string_spares_a_chats_reasoning_but_not_a_raw_text(folder):
    model, options = load(folder), {"engine": "xla", "max_tokens": 9, "stop": ["m", "u"]}
    reply = Chat(model, capacity=256, **options).send("2 + 2?")
    assert (reply.reasoning, reply.text, reply.finish) == ("Hm.", "Fo", "stop")
    assert generate(model, "2 + 2?", **options).text == "".join(REPLY[:3])
    assert generate(model, "assistant", raw=True, **options).text == "<|channel|>analysis<|"


def test_the_command_writes_reasoning_to_stderr(folder):
    result = CliRunner().invoke(
        app, ["chat", "-m", str(folder), "--engine", "xla", "-n", "9"], input="2 + 2?\n"
    )
    assert result.stdout == "Four <\n" and "Hm.\n\n" in result.stderr
