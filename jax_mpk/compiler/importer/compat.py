"""All that differs between the supported versions of jax."""

from collections.abc import Sequence
from typing import Any

from jax._src import dispatch
from jaxlib import _jax, xla_client


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and the values of its constvars. Before jax 0.11, only a ClosedJaxpr has either attribute."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are loop constants, and how many are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def require_devices_when_lowering(primitive: Any) -> None:
    """Has jax name the devices in this primitive's lowering context. There is no public way to ask."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def register_cpu_types_at_once() -> None:
    """jaxlib defers them until its back end starts, and then puts them after the handlers that need them."""
    xla_client.register_custom_type_handler("cpu", _jax.register_custom_type)
