"""Tensor parallelism: a model and its KV cache on a mesh of devices."""

from .collectives import added_once, all_gathered, gathered, summed
from .mesh import AXIS, BY_HEAD, WHOLE, Devices, first_devices, is_on_a_shard, require_count
from .placement import each_shard, joined, scatter
from .specs import cache_spec, devices_of, shard_shape, shard_shapes, weight_specs

__all__ = [
    "AXIS",
    "BY_HEAD",
    "WHOLE",
    "Devices",
    "added_once",
    "all_gathered",
    "cache_spec",
    "devices_of",
    "each_shard",
    "first_devices",
    "gathered",
    "is_on_a_shard",
    "joined",
    "require_count",
    "scatter",
    "shard_shape",
    "shard_shapes",
    "summed",
    "weight_specs",
]
