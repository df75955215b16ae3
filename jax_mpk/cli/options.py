"""The options that several commands share."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

from typer import Option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SHAPE = "smollm2-135m"


class DTypeName(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class EngineName(StrEnum):
    mpk = "mpk"
    xla = "xla"


_SAMPLING = "Sampling"

Model = Annotated[
    str,
    Option("--model", "-m", metavar="NAME_OR_FOLDER", help="A name on the Hugging Face hub, or a folder."),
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
Engine = Annotated[EngineName, Option(help="mpk runs a step as one kernel; xla leaves it to XLA.")]
MaxTokens = Annotated[int, Option("--max-tokens", "-n", min=1, help="The most new tokens.")]
Temperature = Annotated[
    float | None,
    Option(help="0 is greedy. By default 0, or 1 with --top-k or --top-p.", rich_help_panel=_SAMPLING),
]
TopK = Annotated[int | None, Option(help="Sample from the k likeliest tokens.", rich_help_panel=_SAMPLING)]
TopP = Annotated[
    float | None,
    Option(help="Sample from the likeliest tokens that hold this probability.", rich_help_panel=_SAMPLING),
]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.", rich_help_panel=_SAMPLING)]
Batch = Annotated[int, Option(help="Sequences decoded together, 1 to 16.")]
Position = Annotated[int, Option(help="Tokens already in the cache.")]
Capacity = Annotated[int | None, Option(help="Slots in the cache. By default, the position plus 128.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
