"""Finds the model that a command names, and reports on the device."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

from .options import DTypeName, FormatName, MethodName
from .terminal import activity

if TYPE_CHECKING:
    from jax_mpk.models import Decoder

log = logging.getLogger("jax_mpk.load")


def provide_devices(count: int) -> None:
    """Divides the CPU into so many devices, for a machine with no GPU. It must precede JAX's first use."""
    import jax

    if count > max(jax.config.values["jax_num_cpu_devices"], 1):
        with contextlib.suppress(RuntimeError):  # JAX has started, in a program that calls the command
            jax.config.update("jax_num_cpu_devices", count)


def load_models(
    name_or_folder: str,
    dtype: DTypeName | None,
    quantize: FormatName | None,
    speculate: MethodName | None,
    draft: str | None,
    tree_size: int | None,
    guess_cost: float | None,
    devices: int = 1,
    adapter: str | None = None,
) -> tuple[Decoder, dict[str, Any]]:
    """The model, and generate's options for speculation. A draft is whole, in the same dtype and format."""
    import jax

    from jax_mpk.generation.config import require_speculation
    from jax_mpk.generation.served import require_no_draft
    from jax_mpk.runtime.cache import keep_xla_programs

    method = speculate and speculate.value
    require_speculation(method, draft is not None, tree_size, guess_cost)
    provide_devices(devices)
    if jax.default_backend() != "cpu":  # whose programs may not run on another machine that shares the folder
        keep_xla_programs()
    require_no_draft(model := _load(name_or_folder, dtype, quantize, devices, adapter))
    drafter = None if draft is None else _load(draft, dtype, quantize)
    return model, {"speculate": method, "draft": drafter, "tree_size": tree_size, "guess_cost": guess_cost}


def _load(
    name_or_folder: str,
    dtype: DTypeName | None,
    quantize: FormatName | None,
    devices: int = 1,
    adapter: str | None = None,
) -> Decoder:
    from huggingface_hub.utils import disable_progress_bars

    from jax_mpk.models import load

    # The hub's client draws the bars for downloads, even into a log file.
    if not sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()
    with activity() as shown:
        quarters: set[int] = set()

        def on_progress(done: int, total: int) -> None:
            shown.show("loading", done, total)
            if (quarter := 4 * done // max(total, 1)) not in quarters:
                quarters.add(quarter)
                log.info("Loaded %.1f of %.1f GB of %s.", done / 1e9, total / 1e9, name_or_folder)

        return load(
            name_or_folder,
            dtype and dtype.value,
            adapter=adapter,
            quantize=quantize and quantize.value,
            on_progress=on_progress,
            devices=devices,
        )


def find_shape(
    name: str,
    dtype: DTypeName | None,
    quantize: str | None,
    may_be_checkpoint: bool,
    devices: int = 1,
    adapter: str | None = None,
) -> Decoder:
    """A model without weights, from the table of shapes or from a checkpoint's config.json."""
    from jax_mpk.generation.served import require_no_draft
    from jax_mpk.models import SHAPES, abstract_model, load_abstract

    options: dict[str, Any] = {"quantize": quantize and str(quantize), "devices": devices}
    if may_be_checkpoint and (name not in SHAPES or os.path.isdir(name)):
        model: Decoder = load_abstract(name, dtype and dtype.value, adapter=adapter, **options)
        require_no_draft(model)
        return model
    if adapter is not None:
        raise ValueError(f"--adapter needs a checkpoint as --model, and {name} is a named shape.")
    return abstract_model(name, (dtype or DTypeName.bfloat16).value, **options)


def page_size_for(model: Decoder, contiguous: bool, given: int | None = None) -> int | None:
    from jax_mpk.generation.config import PAGE_SIZE

    return given if given is not None or contiguous else min(PAGE_SIZE, model.context)


def device_name(count: int = 1) -> str:
    import jax

    device = jax.local_devices()[0]
    name = "CPU" if device.platform == "cpu" else f"CUDA ({device.device_kind})"
    return name if count == 1 else f"{name} on {count} devices"
