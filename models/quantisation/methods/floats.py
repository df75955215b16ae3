"""The configs of FP8 and MXFP4, as transformers reads them."""

from __future__ import annotations

from collections.abc import Iterable

from ...settings import Settings
from ..formats import Fp8, Mxfp4
from ..layouts import ByteWeights, Mxfp4Blocks
from ..schemes import Rule, Storage
from .common import ALL, PLAIN_HEAD, fp8_blocks, left_out, refuse_scheme, word


def fp8(declared: Settings) -> Iterable[Rule]:
    if (numbers := word(declared, "e4m3", "fmt")) not in ("e4m3", "float8_e4m3fn"):
        refuse_scheme(declared, f"FP8 in {numbers}")
    format = fp8_blocks(declared, "weight_block_size") if "weight_block_size" in declared else Fp8()
    return [*left_out(declared), PLAIN_HEAD, Rule(ALL, Storage(ByteWeights, format))]


def mxfp4(declared: Settings) -> Iterable[Rule]:
    return [*left_out(declared), PLAIN_HEAD, Rule(ALL, Storage(Mxfp4Blocks, Mxfp4()))]
