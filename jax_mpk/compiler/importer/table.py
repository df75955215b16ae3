"""The table of rules, one for each primitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from jax_mpk.compiler.importer.steps import Step
from jax_mpk.compiler.importer.values import Value

# Called with a Site and one Value for each operand.
Lowering = Callable[..., Value | Sequence[Value]]
# Says why a step is beyond its rule, if it is.
Limit = Callable[[Step], str | None]
# How a rule takes complex numbers and PRNG keys: not at all, one half at a time, or whole.
Pairs = Literal["refused", "halves", "whole"]


@dataclass(frozen=True)
class Rule:
    lower: Lowering
    pairs: Pairs
    limit: Limit | None
    rounds: bool  # whether float results depend on how they are computed, so that XLA must fold them


RULES: dict[str, Rule] = {}
# These take the place of the above where an operand or a result is complex.
COMPLEX_RULES: dict[str, Rule] = {}

F = TypeVar("F", bound=Lowering)


def rule(
    *names: str,
    pairs: Pairs = "refused",
    limit: Limit | None = None,
    rounds: bool = False,
    table: dict[str, Rule] = RULES,
) -> Callable[[F], F]:
    def register(lower: F) -> F:
        table.update(dict.fromkeys(names, Rule(lower, pairs, limit, rounds)))
        return lower

    return register


def has_pairs(step: Step) -> bool:
    return any(slot.type and slot.type.is_pair for slot in (*step.inputs, *step.outputs))


def rule_for(step: Step) -> Rule:
    if step.name in COMPLEX_RULES and has_pairs(step):
        return COMPLEX_RULES[step.name]
    return RULES[step.name]
