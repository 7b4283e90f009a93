"""What import-linter cannot see: the use of a private attribute of torch, or of the library."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCUMENTED_BY_PYTHON = {"_asdict", "_replace", "_fields", "_getframe"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in DOCUMENTED_BY_PYTHON


def private_names(source):
    """Those that it defines, and those that it takes from an object or from torch."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
                used.add(name)
            case ast.Import() | ast.ImportFrom() if "torch" in re.split(r"\W", ast.unparse(node)):
                used.update(re.split(r"\W", ast.unparse(node)))
    return defined, set(filter(is_private, used))


def files_that_use_others_private_names(package):
    found = {path: private_names(path.read_bytes()) for path in package.rglob("*.py")}
    own = set().union(*(defined for defined, _ in found.values()))
    return {path.name: used - own for path, (_, used) in found.items() if used - own}


def test_the_library_keeps_torchs_private_names_in_one_file():
    found = files_that_use_others_private_names(ROOT / "camels_ext")
    assert {"_C", "_version", "_orig_mod"} <= found.pop("torch_internals.py")
    assert found == {}


def test_the_trainer_uses_public_names_alone():
    assert files_that_use_others_private_names(ROOT / "python" / "camels_train") == {}
