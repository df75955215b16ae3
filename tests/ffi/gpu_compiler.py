"""Compiles for a described card with XLA's own CUDA plugin, which needs no GPU. Runs in its own process."""

import ctypes
import json
import re

import jax
import numpy as np
import stored_steps
from jax.experimental import topologies
from support.surroundings import SURROUNDINGS, draw, surround

import jax_mpk
from jax_mpk import _native
from jax_mpk.generation.runner.prefill import quick_jit
from jax_mpk.models.quantisation import cache_dtypes
from jax_mpk.runtime import custom_call, host_call, nvrtc

_CARD = """
    platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 }}
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} }} core_count: {workers}
      shared_memory_per_block_optin: {shared}
      shared_memory_per_block: 49152 shared_memory_per_core: {shared} registers_per_core_limit: 65536
      registers_per_block_limit: 65536 threads_per_warp: 32 threads_per_block_limit: 1024
      threads_per_core_limit: 2048 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
      block_dim_limit_z: 65535 fpus_per_core: 128 clock_rate_ghz: 1.5 memory_bandwidth: 2000000000000
      l2_cache_size: 41943040 device_memory_size: 80000000000
    }}"""


def described(name, count=1):
    card = jax_mpk.runtime.resolve_target(name)
    text = _CARD.format(name=name, major=card.arch // 10, workers=card.workers, shared=card.shared_bytes)
    jax.devices()  # loads the plugins
    devices = topologies.get_topology_desc(name, "cuda", target_config=text, topology=f"1x1x{count}").devices
    return devices if count > 1 else devices[0]


def write(states, arguments):
    (cache,), (x,) = states, arguments
    return [jax.lax.dynamic_update_slice(cache, x[None], (x.argmax(), 0))], [x * 2]


def lowered(device, step, surroundings=(), donate=0):
    outer, *arrays = surround(surroundings, step, [np.ones((64, 128), "f")], [np.ones(128, "f")])
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
    return jax.jit(outer, donate_argnums=donate).lower(*shapes)


def calls_in(hlo):
    """For each call: whether XLA made it part of a fusion, and the aliases that it has."""
    fused, found = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo)), []
    for name, body in re.findall(r"^(?:ENTRY )?(%[\w.-]+) .*\{\n((?:  .*\n)*)\}", hlo, re.MULTILINE):
        for call in re.findall(rf'custom_call_target="{jax_mpk.runtime.CALL_NAME}".*', body):
            aliases = re.search(r"output_to_operand_aliasing=(\S+ \S+ \S+),", call)
            found.append({"is_fused": name in fused, "aliases": aliases and aliases[1]})
    return found


def print_matrices_unpacked_at_once():
    def layers(x, packed):
        for weights in jax_mpk.unpack(packed):
            x = jax.numpy.tanh(x @ weights.T)
        return x

    sharding = jax.sharding.SingleDeviceSharding(described("h100"))
    x, weights = (jax.ShapeDtypeStruct((rows, 4096), "bfloat16") for rows in (128, 4096))
    shapes = jax.tree.map(lambda x: x.update(sharding=sharding), (x, [jax_mpk.pack(weights)] * 8))
    compiled = quick_jit(layers).lower(*shapes).compile()
    print(compiled.memory_analysis().temp_size_in_bytes / (2 * weights.size))


def print_whether_keys_pass_through_fp8():
    keys = jax.ShapeDtypeStruct(
        (128, 8, 128), "bfloat16", sharding=jax.sharding.SingleDeviceSharding(described("h100"))
    )
    pool = cache_dtypes.abstract(keys.shape, keys.dtype, "fp8")
    print(
        "f8e4m3fn" in quick_jit(lambda keys: cache_dtypes.rounded(pool, keys)).lower(keys).compile().as_text()
    )


def print_calls(seeds):
    device, step = described("h100"), jax_mpk.megakernel(write)
    programs = [([surrounding], 0) for surrounding in SURROUNDINGS] + [draw(seed) for seed in seeds]
    found = {
        f"{[s.__name__ for s in chosen]}, donating {donate}": calls_in(
            lowered(device, step, chosen, donate).compile().as_text()
        )
        for chosen, donate in programs
    }
    print(json.dumps(found))


def print_copies_in_a_loop():
    step = jax_mpk.megakernel(write)

    def loop(states, arguments):
        return jax.lax.fori_loop(0, 64, lambda _, both: step(*both), (states, arguments))

    print(re.findall(r"(\w+\[[\d,]*\])\S* copy\(", lowered(described("h100"), loop).compile().as_text()))


def print_calls_around_a_host_call():
    step = jax_mpk.megakernel(write)

    def loop(states, arguments):
        def turn(_, both):
            (x,) = both[1]
            posted, x = host_call.post(np.int32(0), x.astype("i"), jax.ShapeDtypeStruct(x.shape, x.dtype), x)
            states, (x,) = step(both[0], [x])
            return states, [x + posted.collect(x)]

        return jax.lax.fori_loop(0, 64, turn, (states, arguments))

    hlo = lowered(described("h100"), loop).compile().as_text()
    print(
        *re.findall(r'custom_call_target="(\w+)"', hlo), *re.findall(r'"known_trip_count":\{"n":"(\d+)"', hlo)
    )


def print_plans():
    step = jax_mpk.megakernel(write)
    for name in ("h100", "a100"):
        text = lowered(described(name), step).as_text()
        print(*(re.search(rf"{field} = (\d+)", text)[1] for field in ("arch", "workers")))


def print_calls_on_a_mesh():
    """The custom calls, XLA's collectives and the large copies in a loop on four cards."""
    mesh, spec = jax.sharding.Mesh(np.array(described("h100", 4)), ("r",)), jax.sharding.PartitionSpec("r")

    @jax_mpk.megakernel
    def step(cache, x):
        (cache,), (x,) = write([cache], [x + jax.lax.psum(x, "r")])
        return cache, x

    def loop(*both):
        return jax.lax.fori_loop(0, 64, lambda _, both: step(*both), both)

    sharding = jax.sharding.NamedSharding(mesh, spec)
    shapes = [jax.ShapeDtypeStruct(shape, "f", sharding=sharding) for shape in [(256, 128), (512,)]]
    sharded = jax.jit(jax.shard_map(loop, mesh=mesh, in_specs=spec, out_specs=spec), donate_argnums=0)
    hlo = sharded.lower(*shapes).compile().as_text()
    print(re.findall(r'custom_call_target="\w+"|all-reduce|f32\[64,128\]\S* copy\(', hlo))


def compile_exported(exported):
    sharding = jax.sharding.SingleDeviceSharding(described("h100"))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in exported.in_avals]
    jax_mpk.register_handlers()
    return jax.jit(exported.call).lower(*shapes).compile()


def put_probe_before_the_handlers(probe_path, driver_path):
    """Returns a function that reads so many bytes of the last image that the pretend driver loaded."""
    probe, handlers = ctypes.CDLL(probe_path), _native.cuda_handlers()
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    for stage in ("instantiate", "initialize"):
        address = address_in(("PyCapsule_GetPointer", ctypes.pythonapi))(handlers[stage], None)
        ctypes.c_void_p.in_dll(probe, stage).value = address
    probe.path = ctypes.c_char_p.in_dll(probe, "driver_path").value = driver_path.encode()
    _native.cuda_handlers = lambda: handlers | {"instantiate": jax.ffi.pycapsule(probe.probe)}
    return lambda size: ctypes.string_at(ctypes.c_void_p.in_dll(probe, "loaded_image").value, size)


def print_what_the_driver_loads(*paths):
    """Stored steps first, while NVRTC has not been loaded."""
    loaded = put_probe_before_the_handlers(*paths)
    for contract in stored_steps.CONTRACTS:
        compile_exported(stored_steps.stored(contract))
        print(loaded(64) in stored_steps.path_of(contract).read_bytes(), loaded(4)[1:].decode())
    try:
        compile_exported(stored_steps.holding_source("cuda"))
    except jax.errors.JaxRuntimeError as error:
        print(str(error).splitlines()[0])
    print(nvrtc.load_nvrtc.cache_info().misses, jax_mpk.runtime.compilation_count())

    steps, attributes, every_byte = [], custom_call.attributes, bytes(range(256))
    custom_call.attributes = lambda step, cubin, _: steps.append(step) or attributes(step, cubin + every_byte)
    lowered(described("h100"), jax_mpk.megakernel(write)).compile()
    expected = jax_mpk.runtime.compile_cuda(steps[0].source, 90).cubin + every_byte
    print(loaded(len(expected)) == expected)
