import numpy as np
import pytest
import tokenizers
from tiny_checkpoints import byte_tokenizer
from tokenizers import decoders, normalizers

from jax_mpk.generation.output.detokenizer import TextStream
from jax_mpk.models import Tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's and Mistral's: bytes for unknown characters, and a first space that decoding strips."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁ab")
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True)
    )
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return inner


@pytest.fixture(params=[byte_tokenizer, sentencepiece_tokenizer])
def tokenizer(request):
    return Tokenizer(request.param())


def test_pieces_are_whole_characters_and_continue_the_prompt(tokenizer):
    rng = np.random.default_rng(0)
    for _ in range(200):
        prompt, rest = ("".join(rng.choice(list("ab  é語🙂\n"), rng.integers(1, 9))) for _ in range(2))
        before = tokenizer.encode(prompt)
        stream = TextStream(tokenizer, before)
        pieces = [stream.push(token) for token in tokenizer.encode(prompt + rest)[len(before) :]]
        assert [piece for piece in pieces if piece] == list(rest)
        assert stream.finish(cut_short=False) == ""


def test_a_character_cut_by_a_limit_is_dropped(tokenizer):
    stream = TextStream(tokenizer)
    pieces = [stream.push(token) for token in tokenizer.encode("a語🙂")[:-1]]
    assert "".join(pieces) + stream.finish(cut_short=True) == "a語"


def test_a_marker_is_text_and_keeps_the_spaces_around_it():
    inner = sentencepiece_tokenizer()
    inner.add_special_tokens(["[THINK]"])
    stream = TextStream(Tokenizer(inner))
    tokens = map(inner.token_to_id, ["[THINK]", "▁", "a", "▁", "[THINK]", "b"])
    assert [stream.push(token) for token in tokens] == ["[THINK]", " ", "a", " ", "[THINK]", "b"]


@pytest.mark.parametrize("run", [b"\xff" * 300, "\ufffd".encode() * 300])
def test_a_long_run_of_broken_characters_is_not_held_back(run):
    tokenizer = Tokenizer(byte_tokenizer())
    token_of = {tokenizer.token_bytes(token): token for token in range(256)}
    stream = TextStream(tokenizer)
    pieces = [stream.push(token_of[bytes([byte])]) for byte in run + "語".encode()]
    assert "".join(pieces) == "\ufffd" * 300 + "語" and max(map(len, pieces)) < 40
