"""Who may know of whom."""

import re
from pathlib import Path

from jax_mpk import compiler, runtime
from jax_mpk.compiler import ops
from jax_mpk.compiler.ops.base import Operation

COMPILER = Path(compiler.__file__).parent


def imports_in(folder):
    pattern = r"from jax_mpk\.compiler\.([\w.]+) import"
    return {path: re.findall(pattern, path.read_text()) for path in folder.rglob("*.py")}


def test_nothing_but_an_operation_knows_its_own_folder():
    for path, modules in imports_in(COMPILER.parent).items():
        for module in modules:
            if module.startswith("ops.") and module != "ops.base":
                assert path.parent == COMPILER.joinpath(*module.split(".")[:2]), (path, module)


def test_each_operation_has_a_matcher_and_a_header_for_each_back_end():
    assert len(ops.matchers()) == len({own.__module__.split(".")[3] for own in Operation.__subclasses__()})
    for operation in Operation.__subclasses__():
        assert {f"cuda/{operation.kind}.h", f"cpu/{operation.kind}.h"} <= runtime.kernel_headers().keys()


def test_the_verifier_shares_only_the_ir_with_the_planner():
    modules = {module for found in imports_in(COMPILER / "passes/verify").values() for module in found}
    assert modules and all(module.startswith(("ir.", "passes.verify.", "target")) for module in modules)
    assert not modules & {"ir.updates", "ir.rewrite", "ir.relabel"}


def test_no_pass_depends_on_the_emitter():
    modules = {module for found in imports_in(COMPILER / "passes").values() for module in found}
    assert modules and not any(module.startswith("emit") for module in modules)
