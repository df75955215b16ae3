import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_agrees_with_xla(example, run_python):
    assert "matches XLA" in run_python(example)


def test_the_code_in_the_guide_runs(run_python):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your-model.md").read_text(), re.DOTALL)
    assert blocks
    assert run_python("\n".join([*blocks, "print('done')"])).endswith("done")
