import re
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"


def test_the_drop_in_example_trains_the_encoder():
    example = re.search(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)[1]
    assert len([line for line in example.splitlines() if line.strip()]) <= 10
    names = {}
    exec(example, names)
    assert names["loss"] > 0
    assert names["encoder"].weight.grad.abs().sum() > 0
