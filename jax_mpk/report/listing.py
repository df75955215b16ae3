"""The program after each pass."""

from collections.abc import Callable, Sequence

from jax_mpk.compiler.pipeline import Plan, compiling, program_of
from jax_mpk.compiler.text.tasks import memory_text, schedule_text, stages_text
from jax_mpk.compiler.text.tensors import dataflow_text, graph_text, tiled_text

_PASSES: dict[str, Callable[[Plan], str]] = {
    "import": lambda plan: graph_text(plan.imported),
    "trim": lambda plan: graph_text(plan.graph),
    "match": lambda plan: dataflow_text(plan.matched),
    "split": lambda plan: dataflow_text(plan.tiled.flow),
    "tile": lambda plan: tiled_text(plan.tiled),
    "materialise": lambda plan: stages_text(plan.schedule.stages),  # numbered as they are everywhere else
    "schedule": lambda plan: schedule_text(plan.schedule),
    "allocate": lambda plan: memory_text(plan.memory),
    "source": lambda plan: program_of(plan).source,
}
_GROUPS = {
    "ir": ("import", "trim", "match", "split", "tile"),
    "tasks": ("materialise", "schedule", "allocate"),
}


def show(plans: Sequence[Plan], what: str) -> str:
    if what not in _PASSES and what not in _GROUPS:
        raise ValueError(f"There is no listing named {what!r}, only {', '.join([*_GROUPS, *_PASSES])}.")
    with compiling():
        texts = [_listing(plan, what) for plan in plans]
    if len(texts) == 1:
        return texts[0]
    return "\n\n".join(f"// Kernel {number}\n\n{text}" for number, text in enumerate(texts))


def _listing(plan: Plan, what: str) -> str:
    if what in _PASSES:
        return _PASSES[what](plan)
    sections, previous = [], None
    for name in _GROUPS[what]:
        text = _PASSES[name](plan)
        sections.append(f"== After {name} ==\n{'Unchanged.' if text == previous else text}")
        previous = text
    return "\n\n".join(sections)
