"""Continual-learning methods. Each file here is named after one, and defines it as `METHOD`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from camels_train.methods._base import Method


def names() -> list[str]:
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(name.replace("_", "-") for name in modules if not name.startswith("_"))


def load(name: str) -> "type[Method]":
    method: type[Method] = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").METHOD
    return method
