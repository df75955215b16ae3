"""Finds the model that a command names, and reports on the device."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

from .options import DTypeName, FormatName, MethodName
from .terminal import activity

if TYPE_CHECKING:
    from jax_mpk.models import Decoder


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
) -> tuple[Decoder, dict[str, Any]]:
    """The model, and generate's options for speculation. A draft is whole, in the same dtype and format."""
    from jax_mpk.generation.speculation import require_options

    method = speculate and speculate.value
    require_options(method, draft is not None, tree_size, guess_cost)
    provide_devices(devices)
    model = _load(name_or_folder, dtype, quantize, devices)
    drafter = None if draft is None else _load(draft, dtype, quantize)
    return model, {"speculate": method, "draft": drafter, "tree_size": tree_size, "guess_cost": guess_cost}


def _load(
    name_or_folder: str, dtype: DTypeName | None, quantize: FormatName | None, devices: int = 1
) -> Decoder:
    from huggingface_hub.utils import disable_progress_bars

    from jax_mpk.models import load

    # The hub's client draws the bars for downloads, even into a log file.
    if not sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()
    with activity() as shown:
        return load(
            name_or_folder,
            dtype and dtype.value,
            quantize=quantize and quantize.value,
            on_progress=lambda done, total: shown.show("loading", done, total),
            devices=devices,
        )


def find_shape(
    name: str, dtype: DTypeName | None, quantize: str | None, may_be_checkpoint: bool, devices: int = 1
) -> Decoder:
    """A model without weights, from the table of shapes or from a checkpoint's config.json."""
    from jax_mpk.models import SHAPES, abstract_model, load_abstract

    options: dict[str, Any] = {"quantize": quantize and str(quantize), "devices": devices}
    if may_be_checkpoint and (name not in SHAPES or os.path.isdir(name)):
        return load_abstract(name, dtype and dtype.value, **options)
    return abstract_model(name, (dtype or DTypeName.bfloat16).value, **options)


def device_name(count: int = 1) -> str:
    import jax

    device = jax.local_devices()[0]
    name = "CPU" if device.platform == "cpu" else f"CUDA ({device.device_kind})"
    return name if count == 1 else f"{name} on {count} devices"
