"""Sums get a stage of their own only where their readers would repeat them."""

import pytest

import jax_mpk
from jax_mpk.bench import Workload
from jax_mpk.models import abstract_model


@pytest.mark.parametrize(("shape", "devices", "batch"), [("llama-3.1-70b", 4, 1), ("qwen3-32b", 2, 4)])
def test_an_exchange_adds_up_the_parts_before_it_and_the_ranks_itself(shape, devices, batch):
    def hops(layers):
        workload = Workload(shape, abstract_model(shape, num_hidden_layers=layers, devices=devices), batch)
        return jax_mpk.explain(workload.step(), *workload.abstract_arguments(), target="h100").hops

    assert hops(2) - hops(1) == 7  # a dense layer's five, and two exchanges
