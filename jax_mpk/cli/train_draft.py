"""jax-mpk train-draft"""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from . import options
from .loading import load_models
from .terminal import note, write

EXAMPLES = (
    "train-draft --out ./draft",
    "train-draft --model ./checkpoint --out ./draft --minutes 30 --prompts prompts.txt",
)


def train_draft(
    out: Annotated[
        str, Option(metavar="FOLDER", help="A new folder for the draft, or that of an interrupted training.")
    ],
    model: options.Model = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    minutes: Annotated[float, Option(help="For writing texts, compiling and training together.")] = 10,
    prompts: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Prompts like those that it will get, one a line, or as JSON Lines in a .jsonl file. "
            "The model invents the rest.",
        ),
    ] = None,
    layers: Annotated[int, Option(min=1, help="The draft's layers.")] = 3,
    seed: Annotated[int, Option(min=0, help="For the texts and the first weights.")] = 0,
    dtype: options.DType = None,
    quantize: options.Quantize = None,
    engine: options.Engine = options.EngineName.mpk,
    devices: options.Devices = 1,
) -> None:
    """Train a draft for speculative decoding, on text that the model writes itself."""
    from jax_mpk import training
    from jax_mpk.training.folder import free_path

    free_path(out)
    given = None if prompts is None else read_prompts(prompts)
    target, _ = load_models(model, dtype, quantize, None, None, None, None, devices, adapter)
    try:
        status = training.train_draft(
            target, out, minutes, given, layers=layers, seed=seed, engine=engine.value
        )
    except KeyboardInterrupt:
        note("\nThe same command resumes the training.")
        raise
    write(f"The draft keeps {status.tokens_per_round:.2f} tokens a round on held-out prompts. To use it:\n")
    adapted = [] if adapter in (None, model) else ["--adapter", str(adapter)]
    write(f"{shlex.join(['jax-mpk', 'chat', '--model', model, *adapted, '--draft', out])}\n")


def read_prompts(path: Path) -> list[Any]:
    try:
        data = path.read_bytes()
        lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}).") from None
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    prompts = [_from_json(line, f"Line {number} of {path}") if is_json else line for number, line in numbered]
    if not prompts:
        raise ValueError(f"{path} holds no prompts.")
    return prompts


def _from_json(line: str, where: str) -> Any:
    try:
        prompt = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError(f"{where} is not valid JSON: each line must be one prompt.") from None
    if isinstance(prompt, dict):
        prompt = prompt.get("messages", prompt.get("prompt"))
    if not isinstance(prompt, str | list):
        raise ValueError(f'{where} must be a string, a list, or an object with "messages" or "prompt".')
    # A log has the answers too, but the draft must learn this model's.
    while (
        isinstance(prompt, list)
        and prompt
        and isinstance(prompt[-1], dict)
        and prompt[-1].get("role") == "assistant"
    ):
        prompt.pop()
    return prompt
