"""The package's modules import each other in one direction."""

import ast
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import jax_mpk.models


@cache
def sources():
    """Each module's package and syntax tree, by its name."""
    found = {}
    for package in (jax_mpk, jax_mpk.models):
        root = Path(package.__file__).parent
        for path in root.rglob("*.py"):
            parts = [*package.__name__.split("."), *path.relative_to(root).with_suffix("").parts]
            found[".".join(parts).removesuffix(".__init__")] = parts[:-1], ast.parse(path.read_bytes())
    del found["jax_mpk"]  # a table of names, each of which is imported on its first use
    return found


def imports(node, package, with_annotations):
    """The dotted names that a tree imports, inside its functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        start = package[: len(package) + 1 - node.level] if node.level else []
        yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)
    elif with_annotations or not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from imports(child, package, with_annotations)


def import_graph(modules, with_annotations):
    graph = {}
    for module, (package, tree) in modules.items():
        names = imports(tree, package, with_annotations)
        graph[module] = {name if name in modules else name.rpartition(".")[0] for name in names} & {*modules}
    return graph


def a_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def reached_from(start, graph):
    reached, unvisited = set(), [start]
    while unvisited:
        new = graph[unvisited.pop()] - reached
        reached |= new
        unvisited += new
    return reached


def test_no_imports_that_run_form_a_cycle():
    graph = import_graph(sources(), with_annotations=False)
    # The one recursion: the first lowering on a mesh runs a self-test, which is a megakernel too.
    graph["jax_mpk.api.meshes"].remove("jax_mpk.api.wrapper")
    assert a_cycle(graph) is None


def test_types_name_each_other_only_within_a_folder():
    """An index and an expression hold each other, and so need `TYPE_CHECKING`. Layers do not."""
    graph = import_graph(sources(), with_annotations=True)
    reached = {module: reached_from(module, graph) for module in graph}
    circular = [(one, other) for one in graph for other in graph[one] if one in reached[other]]
    assert [(one, other) for one, other in circular if sources()[one][0] != sources()[other][0]] == []


def test_a_cycle_is_found_inside_a_function_and_behind_type_checking():
    texts = {
        "p.a": "def f():\n    from . import b",
        "p.b": "import p.c",
        "p.c": "if TYPE_CHECKING:\n    from .a import f",
    }
    modules = {name: (["p"], ast.parse(text)) for name, text in texts.items()}
    assert set(a_cycle(import_graph(modules, with_annotations=True))) == set(texts)
    assert a_cycle(import_graph(modules, with_annotations=False)) is None
