"""Measures what each quantised format of the weights, or of the KV cache, costs in perplexity.

    python -m benchmarks.perplexity [--model NAME_OR_FOLDER] [--text FILE] [--windows 16] [--length 512]
    python -m benchmarks.perplexity --kv-cache --dtype bfloat16

The text is cut into windows, and each is scored from an empty cache, by XLA. The default text is the Python
language reference that comes with the interpreter, so nothing but the model is downloaded.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jax_mpk
from jax_mpk.cli.options import DEFAULT_MODEL
from jax_mpk.generation.served import require_tokenizer
from jax_mpk.generation.step import full_precision
from jax_mpk.models import Decoder
from jax_mpk.models.memory import size_in_bytes
from jax_mpk.models.quantisation.cache_dtypes import KV_CACHE_DTYPES
from jax_mpk.models.quantisation.formats import FORMATS, Quantised


@partial(jax.jit, static_argnums=2)
def _surprise(model: Decoder, window: jax.Array, kv_cache_dtype: str | None) -> jax.Array:
    cache = model.empty_cache(1, len(window), kv_cache_dtype)
    with full_precision(model.dtype):
        logits, _ = model(window[None, :-1], jnp.zeros(1, jnp.int32), cache)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[0].astype(jnp.float32)), window[1:, None], 1).mean()


def perplexity(
    model: Decoder, text: str, windows: int, length: int, kv_cache_dtype: str | None = None
) -> float:
    """Over windows spread evenly through the text."""
    tokens = np.array(require_tokenizer(model).encode(text), np.int32)
    if not (windows >= 1 and 2 <= length <= model.config.context and windows * length <= len(tokens)):
        raise ValueError(
            f"{windows} windows of {length} tokens do not fit a text of {len(tokens):,} "
            f"and a context of {model.config.context:,}."
        )
    starts = np.arange(windows) * (len(tokens) // windows)
    surprises = [float(_surprise(model, tokens[start : start + length], kv_cache_dtype)) for start in starts]
    return float(np.exp(np.mean(surprises)))


def _cases(options: argparse.Namespace) -> Iterator[tuple[str, Decoder, str | None]]:
    """A row's name and size, its model, and the dtype of its cache. The first is the plain one."""
    if options.kv_cache:
        model = jax_mpk.load(options.model, options.dtype)
        for name in KV_CACHE_DTYPES:
            yield f"{name:<9} {size_in_bytes(model.cache_shapes(1, 1, name)):>8,} B a token", model, name
        return
    for name in (None, *(name for name, format in FORMATS.items() if isinstance(format, Quantised))):
        model = jax_mpk.load(options.model, options.dtype, quantize=name)
        yield f"{name or options.dtype:<9} {size_in_bytes(model) / 1e6:>8,.0f} MB", model, None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--kv-cache", action="store_true", help="vary the cache's dtype, and not the weights")
    options = parser.parse_args(argv)
    text = (
        options.text.read_text("utf-8-sig")
        if options.text
        else "\n".join(topics[key] for key in sorted(topics))
    )

    found = []
    for label, model, kv_cache_dtype in _cases(options):
        try:
            found.append(perplexity(model, text, options.windows, options.length, kv_cache_dtype))
        except ValueError as error:
            parser.error(str(error))
        print(f"{label}  perplexity {found[-1]:.2f} ({found[-1] / found[0] - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
