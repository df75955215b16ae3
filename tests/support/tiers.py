"""Splits a test's cases between the default tier and the slow one."""

import pytest


def slow(*values):
    assert not getattr(values[0], "__name__", "").startswith("test_"), "as a decorator it would hide the test"
    return pytest.param(*values, marks=pytest.mark.slow)


def in_cuda(*values, is_slow=False):
    return pytest.param(*values, marks=[pytest.mark.cuda, *[pytest.mark.slow] * is_slow])


def slow_but_for(values, quick):
    return [value if value in quick else slow(value) for value in values]


def each_once_by_default(cases, settings):
    """Every pair of a case and a setting. The default tier runs each case once, with the settings in turn."""
    return [
        (case, setting) if place == number % len(settings) else slow(case, setting)
        for number, case in enumerate(cases)
        for place, setting in enumerate(settings)
    ]
