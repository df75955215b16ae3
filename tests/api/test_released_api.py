"""Whatever released_api.txt lists still works as released. Additions are allowed."""

import builtins
import dis
import functools
import importlib
import inspect
import re
import typing
from ast import literal_eval
from pathlib import Path

import pytest
import typer.main

from jax_mpk.cli import app

TEXT = Path(__file__).with_name("released_api.txt").read_text()
ENTRIES = [line for line in re.sub(r"\n +", " ", TEXT).splitlines() if line and not line.startswith("#")]
BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def entries(verb):
    """Parametrises a test by each entry of the form `path verb words`."""
    found = [entry.split() for entry in ENTRIES]
    cases = [pytest.param(each[0], each[2:], id=each[0]) for each in found if each[1:2] == [verb]]
    assert cases, verb
    return pytest.mark.parametrize(("path", "words"), cases)


def type_of(owner, name):
    if isinstance(computed := getattr(owner, name, None), functools.cached_property):
        owner, name = computed.func, "return"
    return typing.get_type_hints(owner)[name]


def resolve(path):
    package, *names = path.split(".")
    found = importlib.import_module(package)
    for name in names:
        if name == "call":
            found = found()
        elif inspect.ismodule(found) and not hasattr(found, name):
            found = importlib.import_module(f"{found.__name__}.{name}")
        elif not hasattr(found, name):  # a field, or what a function returns
            found = type_of(found, name.rstrip("[]"))
            for _ in range(name.count("[]")):
                found = typing.get_args(found)[0]
        else:
            found = getattr(found, name)
    return found


def breaks(released, current):
    """How a call that fitted the released signature might now fail, or mean something else."""
    now, unnamed = list(current.parameters.values()), []
    for place, old in enumerate(released.parameters.values()):
        new = current.parameters.get(old.name)
        if old.kind == old.POSITIONAL_ONLY:
            new = now[place] if place < len(now) and now[place].kind in BY_POSITION else None
            unnamed.append(new)
        if old.kind in VARIADIC:
            if old.kind not in [each.kind for each in now]:
                yield f"{old} is gone"
        elif new is None:
            yield f"{old.name} is gone"
        elif new.kind not in (old.kind, old.POSITIONAL_OR_KEYWORD):
            yield f"{old.name} is now {new.kind.description}"
        elif old.kind in BY_POSITION and now.index(new) != place:
            yield f"{old.name} has moved"
        elif old.default is not old.empty and (
            new.default is new.empty or old.default not in (..., new.default)
        ):
            yield f"{old.name} has lost its default"
    for new in (each for each in now if each not in unnamed):
        if new.name not in released.parameters and new.kind not in VARIADIC and new.default is new.empty:
            yield f"{new.name} is new and required"


def signature_of(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e.endswith(")")], ids=lambda e: e.partition("(")[0])
def test_a_released_call_still_fits(entry):
    path, _, parameters = entry[:-1].partition("(")
    assert not list(breaks(signature_of(parameters), inspect.signature(resolve(path))))


def test_a_break_is_told_from_an_addition():
    def is_broken(parameters):
        return any(breaks(signature_of("a, b=1, *, c=..., **rest"), signature_of(parameters)))

    assert not is_broken("a=0, b=1, d=2, c=3, *, e=4, **others")
    for start in ("a, *", "a, b=2, *", "a, b, *", "a, d=2, b=1, *", "a, *, b=1", "a, /, b=1", "a, b=1, *, d"):
        assert is_broken(f"{start}, c=3, **rest"), start
    assert is_broken("a, b=1, *, c=3") and is_broken("a, b=1, *, c, **rest")
    by_position = signature_of("a, /, b")
    assert not any(breaks(by_position, signature_of("renamed, b")))
    assert all(any(breaks(by_position, signature_of(now))) for now in ("b", "*, a, b", "a, c, b"))


@entries("exports")
def test_a_package_still_exports(path, words):
    package = resolve(path)
    assert [name for name in words if name not in package.__all__ or not hasattr(package, name)] == []


@entries("has")
def test_a_class_keeps_its_attributes(path, words):
    kind = resolve(path)
    fields = {name for base in getattr(kind, "__mro__", ()) for name in inspect.get_annotations(base)}
    if inspect.isfunction(start := vars(kind).get("__init__")):  # which sets those of an instance
        fields |= {each.argval for each in dis.get_instructions(start) if each.opname == "STORE_ATTR"}
    assert set(words) <= {*fields, *dir(kind)}


@entries("is")
def test_an_error_is_caught_as_before(path, words):
    assert issubclass(resolve(path), getattr(builtins, *words))


@entries("equals")
def test_a_constant_keeps_its_value(path, words):
    assert resolve(path) == literal_eval(*words)


@entries("holds")
def test_a_table_keeps_its_keys(path, words):
    assert set(words) <= set(resolve(path))


@entries("accepts")
def test_a_name_is_still_known(path, words):
    assert [resolve(path)(word).name for word in words] == words


@entries("takes")
def test_a_command_keeps_its_arguments_and_flags(path, words):
    command, (_, _, name) = typer.main.get_command(app), path.partition(".")
    parameters = (command.commands[name] if name else command).params
    now = [word for each in parameters for word in (*each.opts, *each.secondary_opts)]
    assert set(words) <= set(now)
    released, current = ([word for word in each if word[0] != "-"] for each in (words, now))
    assert current[: len(released)] == released


@entries("parses")
def test_a_benchmark_keeps_its_flags(path, words, capsys):
    with pytest.raises(SystemExit, match="0"):
        resolve(path).main(["--help"])
    assert set(words) <= set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
