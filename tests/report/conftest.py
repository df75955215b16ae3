import pytest


@pytest.fixture
def oddly_named_step():
    """A step from a file whose name means something to XML, Graphviz, C++ and a terminal."""
    return eval(compile("lambda x, weight: x @ weight", 'a\\<b>&"\x1b[0m\n.py', "eval"))
