"""Whole programs keep their values through the import, as run by the interpreter."""

import pytest
from support.decoding import SMALL, check_form
from support.interpreter import interpreted
from support.random_programs import campaign_seeds, check_random_program
from support.tiers import slow_but_for

from benchmarks.decoder import SPELLINGS, combined_forms, single_forms

COMBINED = combined_forms()


def test_the_combined_forms_make_every_choice():
    for part, choices in SPELLINGS.items():
        assert {getattr(form, part) for form in COMBINED} == set(choices)


# The default tier runs the first four as kernels, in test_parity_spellings.py.
@pytest.mark.parametrize("form", slow_but_for(single_forms() + COMBINED, quick=COMBINED[4:]), ids=str)
def test_decoder(form):
    check_form(interpreted, form, SMALL.replace(batch=3), "float32")


@pytest.mark.parametrize("seed", slow_but_for(range(104, 110), quick=(104, 105, 106)))
def test_random_program(seed):
    check_random_program(interpreted, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", campaign_seeds())
def test_random_program_campaign(seed):
    check_random_program(interpreted, seed)
