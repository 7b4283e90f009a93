"""Changing a run of `fit` in other ways than by adding rows. Each change is a further stage."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from camels_train.errors import UserError

if TYPE_CHECKING:
    import torch

    from camels_train.learner.commands import Editor
    from camels_train.results import Results

_Path = str | os.PathLike[str]


def _editor(run: _Path, command: str, model: Any, device: "str | torch.device" = "cpu") -> "Editor":
    from camels_train.learner.commands import Editor
    from camels_train.store.fit_folder import FitFolder

    folder = FitFolder(Path(run).expanduser())
    folder.require_a_run(command)
    return Editor(folder, str(device), model)


def undo(run: _Path, *, model: Any = None) -> "Results":
    """Takes back the latest change, and the run learns on from there.

    It reaches back as many changes as the run's ``undo_depth``, by default one, and never past a
    forgetting of rows. ``model`` is as for `load`.
    """
    with warnings.catch_warnings():
        return _editor(run, "undo", model).undo()


def drop_undo(run: _Path) -> int:
    """Removes what a run keeps for `undo`, and gives the number of changes that this covered."""
    with warnings.catch_warnings():
        from camels_train.learner.stored_history import read_manifest
        from camels_train.store.fit_folder import FitFolder
        from camels_train.store.lock import locked

        folder = FitFolder(Path(run).expanduser())
        folder.require_a_run("undo")
        with locked(folder.path):
            manifest = read_manifest(folder)
            if manifest["undo"]:
                folder.amend(manifest | {"undo": []})
        return len(manifest["undo"])


def forget(
    run: _Path,
    data: Any = None,
    *,
    class_name: str | int | None = None,
    frozen: bool = False,
    device: "str | torch.device" = "cpu",
    model: Any = None,
    **settings: Any,
) -> "Results":
    """Erases rows from a run, whichever stage brought them. Or retires a class.

    Args:
        run: The run's folder.
        data: The rows, in any form that the run learns from or predicts for. The earlier stages
            that held them are removed too, and so is what `undo` would need.
        class_name: In the place of ``data``, a class that is never to be answered again. Its rows
            stay in the sums.
        frozen: Drops an encoder that has adapted, which cannot forget, and keeps the frozen one.
        device: Where the encoder runs.
        model: As for `load`.
        **settings: The flags of `camels predict` that say how to read a file.

    Returns:
        The stage's entry. ``rows`` were taken out, and ``never_learned`` were not found.
    """
    if (data is None) == (class_name is None):
        raise UserError("Give either the rows to erase, with --data, or a class, with --class.")
    if data is None and (frozen or settings):
        raise UserError("--class takes no other flag.")
    with warnings.catch_warnings():
        editor = _editor(run, "forget", model, device)
        if data is None:
            return editor.retire(str(class_name))
        return editor.forget(data, settings, frozen)


def rename(run: _Path, old: str | int, new: str | int, *, model: Any = None) -> "Results":
    """Renames a class, or joins it to ``new`` if that exists. ``model`` is as for `load`."""
    with warnings.catch_warnings():
        return _editor(run, "rename", model).rename(str(old), str(new))


def merge(
    out: _Path, runs: Iterable[_Path], *, overwrite: bool = False, model: Any = None
) -> "Results":
    """Joins runs that were fitted apart into a new one. They stay as they are.

    Args:
        out: The new run's folder.
        runs: Two or more, on one encoder or on the same columns. Classes are matched by name.
        overwrite: Replaces the run in ``out``, once the new one is finished.
        model: As for `load`.
    """
    with warnings.catch_warnings():
        from camels_train.learner import commands
        from camels_train.store.fit_folder import FitFolder

        paths = [runs] if isinstance(runs, str | os.PathLike) else runs
        folder, *sources = (FitFolder(Path(each).expanduser()) for each in (out, *paths))
        return commands.merge(folder, sources, model, overwrite)
