import pytest
from tiny_checkpoints import write_checkpoint, write_json

from jax_mpk.models import load
from jax_mpk.models.loading.sampling_defaults import SamplingDefaults
from jax_mpk.models.settings import Settings


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, SamplingDefaults()),
        ({"temperature": 0.6, "num_beams": 1, "top_p": None}, SamplingDefaults(False, 0.6)),
        ({"do_sample": True}, SamplingDefaults(True, top_k=50)),
        ({"do_sample": True, "top_k": None}, SamplingDefaults(True)),
        ({"do_sample": 1, "top_k": 20.0, "min_p": 0.1}, SamplingDefaults(True, top_k=20, min_p=0.1)),
        (
            {"do_sample": "yes", "typical_p": 0.9},
            SamplingDefaults(ignored=('do_sample="yes"', "typical_p=0.9")),
        ),
    ],
)
def test_the_meaning_is_that_of_transformers(values, expected):
    assert SamplingDefaults.read(Settings(values)) == expected


@pytest.mark.parametrize("key", ["do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"])
@pytest.mark.parametrize(
    "value", ["0.7", -5, [1], {}, float("nan"), float("inf"), 10**400], ids=lambda value: repr(value)[:8]
)
def test_an_odd_value_is_set_aside_by_name(key, value):
    defaults = SamplingDefaults.read(Settings({key: value}))
    assert not getattr(defaults, key)
    assert [each.partition("=")[0] for each in defaults.ignored] == [key]


def test_a_checkpoint_loads_quietly_with_what_is_usable(tmp_path):
    write_json(write_checkpoint(tmp_path) / "generation_config.json", {"top_p": 0.9, "temperature": "warm"})
    assert load(tmp_path).sampling_defaults == SamplingDefaults(top_p=0.9, ignored=('temperature="warm"',))
