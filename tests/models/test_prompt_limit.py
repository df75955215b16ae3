"""A text that cannot fit is refused with little of it tokenised, and one that fits never is."""

import threading
from concurrent.futures import CancelledError

import pytest
from tiny_checkpoints import byte_tokenizer
from tokenizer_cases import byte_level, sentencepiece
from tokenizers import AddedToken

from jax_mpk.models import Tokenizer
from jax_mpk.models.tokenizer import control_tokens, tokenizer
from jax_mpk.models.tokenizer.chat_template import ChatTemplate
from jax_mpk.models.tokenizer.prompt_limit import PromptLimit, PromptTooLong

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.content.split('</think>')[-1] }}"
    "{{ tools | tojson(indent=4) if tools }}<|end|>{% endfor %}"
)


def extended(inner, *tokens):
    inner.add_tokens(list(tokens))
    return inner


def swallowing():
    return extended(byte_tokenizer(), AddedToken("<x>", lstrip=True, rstrip=True))


def user(text):
    return {"role": "user", "content": text}


def nested(value, depth):
    return nested([value], depth - 1) if depth else value


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that goes to the library."""
    lengths, usual = [], control_tokens.encoding_of

    def spy(inner, text, **options):
        lengths.append(len(text))
        return usual(inner, text, **options)

    for module in (control_tokens, tokenizer):
        monkeypatch.setattr(module, "encoding_of", spy)
    return lengths


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([user("word " * 200_000)], None),
        ([user("<|end|>" * 100_000)], None),
        ([user("a")] * 20_000, None),
        ([user("a")] * 10_000, ["x" * 1_000_000]),
        ([user("a")], nested([0] * 100_000, 100)),
    ],
    ids=["words", "spellings", "messages", "tools in each turn", "indentation"],
)
def test_a_conversation_far_too_long_is_not_tokenised(messages, tools, tokenised):
    chat = Tokenizer(byte_tokenizer(), ChatTemplate(TEMPLATE, {}))
    with pytest.raises(PromptTooLong):
        chat.encode_chat(messages, {"tools": tools}, limit=PromptLimit(1000))
    assert 0 < sum(tokenised) < 100_000


@pytest.mark.parametrize("make", [byte_tokenizer, swallowing])
def test_nor_is_a_raw_text(make, tokenised):
    with pytest.raises(PromptTooLong):
        Tokenizer(make()).encode("a" + " " * 1_000_000 + "a", limit=PromptLimit(1000))
    assert 0 < sum(tokenised) < 100_000


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (byte_level, "a " * 40_000),
        (sentencepiece, "ab a " * 20_000),
        (lambda: extended(byte_tokenizer(), "-" * 99 + "="), ("-" * 99 + "=") * 2000),
        (swallowing, " " * 100_000 + "<x>" + "\n" * 100_000),
    ],
    ids=["byte level", "sentencepiece", "long tokens", "swallowed spaces"],
)
def test_a_text_that_just_fits_passes(make, text):
    inner = make()
    tokens = inner.encode(text).ids
    assert Tokenizer(inner).encode(text, limit=PromptLimit(len(tokens))) == tokens


def test_what_the_template_leaves_out_does_not_count():
    chat = Tokenizer(byte_tokenizer(), ChatTemplate(TEMPLATE, {}))
    messages = [user("a"), {"role": "assistant", "content": "hm " * 100_000 + "</think>b"}, user("c")]
    assert len(chat.encode_chat(messages, limit=PromptLimit(9))) == 9


def test_cancelling_ends_a_rendering_midway():
    cancelled, turns = threading.Event(), []

    def turn():
        turns.append(cancelled.set())

    chat = Tokenizer(byte_tokenizer(), ChatTemplate("{% for m in messages %}{{ turn() }}{% endfor %}", {}))
    with pytest.raises(CancelledError):
        chat.encode_chat([user("a")] * 9, {"turn": turn}, limit=PromptLimit(99, cancelled))
    assert len(turns) == 1
