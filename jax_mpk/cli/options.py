"""The options that several commands share."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

from typer import Context, Option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SHAPE = "smollm2-135m"


class DTypeName(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class EngineName(StrEnum):
    mpk = "mpk"
    xla = "xla"


class FormatName(StrEnum):
    lossless = "lossless"
    int8 = "int8"
    fp8 = "fp8"
    int4 = "int4"


class CacheDTypeName(StrEnum):
    auto = "auto"
    fp8 = "fp8"
    int8 = "int8"


class MethodName(StrEnum):
    lookup = "lookup"
    mtp = "mtp"


_SAMPLING, _SPECULATION = "Sampling", "Speculation"


def _as_default_model(context: Context, adapter: str | None) -> str | None:
    """Without --model, the base is the one that the adapter names."""
    if adapter is not None:
        context.default_map = {**(context.default_map or {}), "model": adapter}
    return adapter


Model = Annotated[
    str,
    Option("--model", "-m", metavar="NAME_OR_FOLDER", help="A name on the Hugging Face hub, or a folder."),
]
Adapter = Annotated[
    str | None,
    Option(
        metavar="NAME_OR_FOLDER",
        help="Apply this PEFT LoRA adapter. Without --model, to the base model that it names.",
        callback=_as_default_model,
        is_eager=True,
    ),
]
ModelForShape = Annotated[
    str | None,
    Option(
        "--model", "-m", metavar="NAME_OR_FOLDER", help="Take the shape from this checkpoint's config.json."
    ),
]
DType = Annotated[
    DTypeName | None, Option(help="By default, the checkpoint's own; bfloat16 for a named shape.")
]
Quantize = Annotated[FormatName | None, Option(help="Hold the weight matrices in this format.")]
QuantizeShape = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        help=f"Hold the weight matrices as {', '.join(FormatName)}; or as checkpoints do, in awq, gptq, "
        "gptq-ordered, fp8-block, mxfp4 or nvfp4. awq+int4 holds the head as int4 too.",
    ),
]
KVCacheDType = Annotated[
    CacheDTypeName,
    Option(help="Keep keys and values in the model's dtype, or in a byte each, which can change the text."),
]
Engine = Annotated[EngineName, Option(help="mpk runs a step as one kernel; xla leaves it to XLA.")]
Devices = Annotated[
    int, Option(min=1, max=64, help="Split the model among so many GPUs, or parts of the CPU.")
]
Fallback = Annotated[
    bool, Option("--fallback", help="Leave the exchanges between devices to XLA, with kernels between them.")
]
MaxTokens = Annotated[int, Option("--max-tokens", "-n", min=1, help="The most new tokens.")]
Temperature = Annotated[
    float | None,
    Option(
        help="0 is greedy. By default 0, or 1 with --top-k, --top-p or --min-p.", rich_help_panel=_SAMPLING
    ),
]
TopK = Annotated[int | None, Option(help="Sample from the k likeliest tokens.", rich_help_panel=_SAMPLING)]
TopP = Annotated[
    float | None,
    Option(help="Sample from the likeliest tokens that hold this probability.", rich_help_panel=_SAMPLING),
]
MinP = Annotated[
    float | None,
    Option(
        help="Sample from the tokens at least this share as likely as the best.", rich_help_panel=_SAMPLING
    ),
]
RepetitionPenalty = Annotated[
    float | None,
    Option(help="Above 1, discourages every token of the text so far.", rich_help_panel=_SAMPLING),
]
PresencePenalty = Annotated[
    float | None,
    Option(help="-2 to 2: taken from the logit of each token generated.", rich_help_panel=_SAMPLING),
]
FrequencyPenalty = Annotated[
    float | None,
    Option(help="-2 to 2: taken from a logit each time its token is generated.", rich_help_panel=_SAMPLING),
]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End the text before this string. May be repeated.")
]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.", rich_help_panel=_SAMPLING)]
Speculate = Annotated[
    MethodName | None,
    Option(
        help="Verify draft tokens from earlier in the text, or from the checkpoint's MTP head.",
        rich_help_panel=_SPECULATION,
    ),
]
Draft = Annotated[
    str | None,
    Option(
        metavar="NAME_OR_FOLDER",
        help="Draft with this DFlash, DSpark or EAGLE-3 checkpoint, or with this smaller model.",
        rich_help_panel=_SPECULATION,
    ),
]
TreeSize = Annotated[
    int | None,
    Option(
        help="A request's tokens in such a step, 2 to 64. By default 8, or 16 for a learned draft.",
        rich_help_panel=_SPECULATION,
    ),
]
GuessCost = Annotated[
    float | None,
    Option(
        help="What such a step costs, in plain steps. By default, it is measured. 0 always speculates.",
        rich_help_panel=_SPECULATION,
    ),
]
Tokens = Annotated[int, Option(help="Tokens of each row in a step, 1 to 64, verified as a tree.")]
PrefillTokens = Annotated[int, Option(help="Tokens of one more request's prompt, in the same step.")]
PageSize = Annotated[
    int | None, Option(help="Tokens in a page of the KV cache. By default 64, as in the engine.")
]
Contiguous = Annotated[
    bool, Option("--contiguous", help="Keep the KV cache without pages, unless --page-size is given.")
]
Int8Cache = Annotated[bool, Option("--int8-cache", help="Short for --kv-cache-dtype int8.")]
Batch = Annotated[int, Option(help="Sequences decoded together, 1 to 256.")]
Position = Annotated[int, Option(help="Tokens already in the cache.")]
Capacity = Annotated[int | None, Option(help="Slots in the cache. By default, the position plus 128.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
