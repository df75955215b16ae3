"""The server of benchmarks.serving: what `jax-mpk serve` runs, on a model that may have random weights."""

import argparse
import itertools
import string
from multiprocessing.connection import Connection

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

import jax_mpk
from jax_mpk.cli.serve import exiting_on_sigterm
from jax_mpk.models import Decoder, Tokenizer, abstract_model, load_abstract, with_random_weights
from jax_mpk.models.tokenizer.chat_template import ChatTemplate
from jax_mpk.serve import Limits
from jax_mpk.serve.listener import Listener
from jax_mpk.serve.service import Service

_SPECIAL = ["<|user|>", "<|end|>", "<|reply|>"]
_TEMPLATE = "{% for message in messages %}<|user|>{{ message.content }}<|end|>{% endfor %}<|reply|>"


def synthetic_tokenizer(size: int) -> Tokenizer:
    """A byte-level BPE of ASCII and every short word, so that whichever token is drawn has text to stream."""
    splitter = ByteLevel(add_prefix_space=False)
    letters = [splitter.pre_tokenize_str(chr(code))[0][0] for code in range(128)]
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = (letters[ord(" ")] + "".join(word) for word in itertools.chain.from_iterable(spellings))
    merged = list(itertools.islice(words, size - len(letters) - len(_SPECIAL)))
    vocabulary = {piece: token for token, piece in enumerate(letters + merged)}
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged])
    )
    inner.pre_tokenizer, inner.decoder = splitter, tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(_SPECIAL)
    return Tokenizer(inner, ChatTemplate(_TEMPLATE, {}))


def shape_of(options: argparse.Namespace) -> Decoder:
    if options.model:
        return load_abstract(options.model, options.dtype)
    return abstract_model(options.shape, options.dtype)


def host(options: argparse.Namespace, ready: Connection) -> None:
    """Sends its URL once it is warm, and serves until SIGTERM."""
    with exiting_on_sigterm(), Listener("127.0.0.1", 0) as listener:
        if options.model:
            model = jax_mpk.load(options.model, options.dtype)
        else:
            model = with_random_weights(shape_of(options))
            model.tokenizer = synthetic_tokenizer(model.vocabulary)
        model.stop_tokens = ()  # so that every answer is as long as it was asked to be
        sizes = {"batch_sizes": options.batch_sizes} if options.batch_sizes else {}
        engine = jax_mpk.Engine(
            model,
            engine=options.engine,
            max_batch=max(options.clients),
            context=options.context,
            cache_tokens=options.cache_tokens,
            **sizes,
        )
        listener.serve(Service(engine, "benchmark", Limits()), None, lambda: ready.send(listener.url))
