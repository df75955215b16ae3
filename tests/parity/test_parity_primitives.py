"""Every primitive through the default back end, many to a kernel, on edge values and out-of-range indices."""

import pytest
from support import array_cases, scalar_cases
from support.engines import compiled


@pytest.mark.parametrize("case", scalar_cases.CASES, ids=str)
def test_scalar_operations(case):
    case.check(compiled)


@pytest.mark.parametrize("case", array_cases.CASES, ids=str)
def test_array_operations(case):
    case.check(compiled)
