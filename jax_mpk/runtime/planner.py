"""Plans a step in a process of its own. That takes seconds, in which this one's threads need the GIL."""

import dataclasses
import os
import pickle
import subprocess
import sys
from typing import Any

from jax_mpk.compiler.pipeline import compiling, import_for, plan_graph, program_of
from jax_mpk.compiler.program import Program
from jax_mpk.compiler.target import Target


def compile_apart(jaxpr: Any, target: Target, platform: str | None = None) -> Program:
    """As `compile_jaxpr`. If the other process fails, this one plans, and raises what there is to raise."""
    graph, declared = import_for(jaxpr, target, platform)
    without_arrays = dataclasses.replace(graph, constants=tuple(range(len(graph.constants))))
    try:
        with compiling():  # in order, or pickle would go as deep as the step is long
            request = pickle.dumps((graph.order, without_arrays, declared, target))
        program: Program = pickle.loads(_answer(request))
    except (OSError, subprocess.CalledProcessError, pickle.PickleError, RecursionError):
        return program_of(plan_graph(graph, declared, target))
    constants = (graph.constants[each] if isinstance(each, int) else each for each in program.constants)
    return dataclasses.replace(program, target=target, constants=tuple(constants))


def _answer(request: bytes) -> bytes:
    # multiprocessing would run the user's script again.
    command = [sys.executable, "-P", "-c", f"import {__name__} as planner; planner.main()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        command, input=request, env=environment, capture_output=True, check=True, start_new_session=True
    ).stdout


def main() -> None:
    with compiling():
        _, graph, declared, target = pickle.load(sys.stdin.buffer)
        pickle.dump(program_of(plan_graph(graph, declared, target)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
        os._exit(0)  # sooner than by freeing the IR
