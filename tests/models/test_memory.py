"""A GPU's free memory comes from JAX's allocator, or else from the driver, and never from the host."""

import ctypes
from types import SimpleNamespace

import jax
import pytest
from jaxlib import xla_client

from jax_mpk.models.memory import free_bytes, shortage


class Driver:
    """Card n has n + 1 GB free, which it tells only within its context."""

    def __init__(self):
        self.retained, self.current, self.status = [], [], 0

    def cuDeviceGet(self, card, ordinal):
        card._obj.value = ordinal

    def cuDevicePrimaryCtxRetain(self, context, card):
        context._obj.value = card.value + 1
        self.retained.append(card.value)

    def cuDevicePrimaryCtxRelease_v2(self, card):
        self.retained.remove(card.value)

    def cuCtxPushCurrent_v2(self, context):
        self.current.append(context.value)

    def cuCtxPopCurrent_v2(self, context):
        self.current.pop()

    def cuMemGetInfo_v2(self, free, total):
        free._obj.value, total._obj.value = self.current[-1] * 10**9, 80 * 10**9
        return self.status


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    yield driver
    assert not driver.retained and not driver.current


def use_card(monkeypatch, stats):
    card = SimpleNamespace(
        platform="gpu", device_kind="Card", local_hardware_id=6, memory_stats=lambda: stats
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [card])


@pytest.mark.parametrize("stats", [None, {}, {"bytes_in_use": 5, "bytes_limit": 0}])
def test_a_gpu_without_statistics_asks_the_driver(monkeypatch, driver, stats):
    use_card(monkeypatch, stats)
    assert free_bytes() == 7 * 10**9
    assert shortage(8 * 10**9) == "needs 8.00 GB, but the Card has room for 7.00 GB"
    driver.status = 999
    with pytest.raises(RuntimeError, match="cuMemGetInfo_v2 gave CUDA error 999"):
        free_bytes()


def test_the_advice_names_a_variable_that_jaxlib_reads(monkeypatch):
    use_card(monkeypatch, {"bytes_limit": 9, "bytes_in_use": 5})
    assert free_bytes() == 4 and "XLA_CLIENT_MEM_FRACTION" in shortage(5)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.5


@pytest.mark.gpu
def test_free_memory_follows_the_card_under_the_platform_allocator(run_python):
    script = """
        import jax.numpy as jnp
        from jax_mpk.models.memory import free_bytes

        jnp.ones(8, jnp.uint8).block_until_ready()
        before, held = free_bytes(), jnp.ones(1 << 29, jnp.uint8).block_until_ready()
        print((before - free_bytes()) / held.nbytes)
    """
    assert 0.9 < float(run_python(script, XLA_PYTHON_CLIENT_ALLOCATOR="platform")) < 2.5
