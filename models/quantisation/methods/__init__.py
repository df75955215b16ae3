"""For each `quant_method`, a function from its config to the rules that say how each matrix is stored."""

from collections.abc import Callable, Iterable

from ...settings import Settings
from ..schemes import Rule
from . import compressed_tensors, floats, integers, modelopt

METHODS: dict[str, Callable[[Settings], Iterable[Rule]]] = {
    "awq": integers.awq,
    "gptq": integers.gptq,
    "auto-round": integers.auto_round,
    "fp8": floats.fp8,
    "fbgemm-fp8": floats.fp8,
    "modelopt": modelopt.rules,
    "mxfp4": floats.mxfp4,
    "compressed-tensors": compressed_tensors.rules,
}
