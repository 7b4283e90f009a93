"""The trainer, from Python. The names here are public, and the modules below are internal."""

import importlib
from typing import TYPE_CHECKING, Any

from camels_train.api import (
    drop_undo,
    evaluate,
    export,
    fit,
    forget,
    history,
    learn,
    load,
    merge,
    rename,
    serve,
    table,
    train,
    undo,
)
from camels_train.config.options import option

if TYPE_CHECKING:
    from camels_train.experiments.methods.base import Batch, Method
    from camels_train.experiments.methods.memory_method import MemoryMethod
    from camels_train.learner.estimators import Classifier, Regressor, Tagger
    from camels_train.results import Results

__all__ = [
    "Batch",
    "Classifier",
    "MemoryMethod",
    "Method",
    "Regressor",
    "Results",
    "Tagger",
    "drop_undo",
    "evaluate",
    "export",
    "fit",
    "forget",
    "history",
    "learn",
    "load",
    "merge",
    "option",
    "rename",
    "serve",
    "table",
    "train",
    "undo",
]

# Imported on first use, so that `camels --help` needs no torch.
_MODULES = {
    "Batch": "experiments.methods.base",
    "MemoryMethod": "experiments.methods.memory_method",
    "Method": "experiments.methods.base",
    "Classifier": "learner.estimators",
    "Regressor": "learner.estimators",
    "Results": "results",
    "Tagger": "learner.estimators",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
