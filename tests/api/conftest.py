import jax
import pytest


@pytest.fixture(autouse=True)
def _full_precision_reference():
    with jax.default_matmul_precision("highest"):
        yield
