"""The Python interface, on which the `camels` command is built.

The rest of the package is imported inside each call, so that `camels --help` needs no torch. That
happens under `catch_warnings`, since importing NumPy or scikit-learn adds warning filters.
"""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from camels_train import progress
from camels_train.api.changes import drop_undo as drop_undo
from camels_train.api.changes import forget as forget
from camels_train.api.changes import merge as merge
from camels_train.api.changes import rename as rename
from camels_train.api.changes import undo as undo
from camels_train.api.serving import serve as serve
from camels_train.config.fitting import FIT_FLAGS, MAY_CHANGE, checked
from camels_train.config.settings import FROM_PYTHON
from camels_train.errors import UserError
from camels_train.progress import Progress

if TYPE_CHECKING:
    import torch

    from camels_train.data import InMemory
    from camels_train.experiments.methods.base import Method
    from camels_train.experiments.models.backbones import Backbone
    from camels_train.experiments.runs.request import Request
    from camels_train.predictor import Predictor
    from camels_train.results import Results

_Path = str | os.PathLike[str]


@overload
def train(data: Any = None, *, seeds: None = None, **keywords: Any) -> "Results": ...
@overload
def train(data: Any = None, *, seeds: int, **keywords: Any) -> "list[Results]": ...
def train(
    data: Any = None,
    *,
    test: Any = None,
    model: "str | Backbone | None" = None,
    method: "str | type[Method] | None" = None,
    seeds: int | None = None,
    out: _Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    on_progress: "Callable[[Progress], None] | None" = None,
    on_note: Callable[[str], None] | None = None,
    **settings: Any,
) -> "Results | list[Results]":
    """Learns a sequence of tasks, and scores every task after each.

    The caller's random state, thread count and warning filters are left as they were. Bad input
    raises ValueError, and a setting that can have no effect is named in a warning.

    Args:
        data: A list of tasks, each a pair ``(x, y)`` of tensors or a Dataset of such pairs. Or one
            of those alone, which is split by class. Or a data frame, which is read as a table is.
            Or a name or a path, as for ``--data``.
        test: Test data in the same form. Without it, a fifth of each class is held out.
        model: The encoder, from inputs to embeddings: the trainer adds the head. A module is
            copied. A function that makes one is called once the seed is set. Or one of our names.
        method: One of our names, or a subclass of `Method`.
        seeds: Runs this many seeds, counting on from ``seed``, and returns a list.
        out: The run's folder. Without it nothing is written.
        resume: Continues the run in ``out``. Settings that are left out keep their values.
        overwrite: Replaces the run in ``out``, once the new one is finished.
        tensorboard: Also logs to the folder's ``tensorboard``.
        on_progress: Is called about every 25 steps, with an object that has ``task``, ``tasks``,
            ``done`` (the share of the task) and ``loss``.
        on_note: Is called with each remark, such as on how the data was read.
        **settings: Any flag of `camels train`, as in ``batch_size=32``, or an option of the method.

    Example:
        >>> results = train(scenario="split", method="er", tasks=2, epochs=5)
        >>> results["average_accuracy"] > 0.8
        True
    """
    if out is None and (resume or overwrite or tensorboard):
        raise UserError("resume, overwrite and tensorboard need a folder: give out=.")
    if isinstance(settings.get("tasks"), list | tuple):
        raise UserError("tasks= is a number. Give the tasks themselves as data=.")
    with warnings.catch_warnings():
        from camels_train.experiments.runs import session
        from camels_train.experiments.seeds import train_seeds

        parts = {"data": data, "test": test, "model": model, "method": method}
        callbacks = {"on_progress": on_progress, "on_note": on_note}
        request = _request(parts, settings, out, resume, overwrite, tensorboard, callbacks)
        return session.train(request) if seeds is None else train_seeds(request, seeds)


def fit(
    run: _Path,
    data: Any = None,
    *,
    test: Any = None,
    weights: Any = None,
    overwrite: bool = False,
    on_progress: "Callable[[Progress], None] | None" = None,
    on_note: Callable[[str], None] | None = None,
    **settings: Any,
) -> "Results":
    """Starts a model in the folder ``run``: a closed-form head, on a pretrained encoder if need be.

    `learn` adds further data. Unless ``adapt=True``, the encoder is frozen and no sample is stored.

    Args:
        run: The run's folder.
        data: A path, as for ``--data``. Or a data frame, an object of `datasets`, a Dataset, or a
            pair of inputs and their labels. The inputs are a list of texts or of images, a data
            frame or an array. A label that is a list is several tags.
        test: Data to score on, in the same form. It is not learned.
        weights: What each row counts for, if ``data`` is no path. A file has a ``weight_column``.
        overwrite: Replaces the run in the folder, once the new one is finished.
        on_progress: Is called after each batch, with an object whose ``done`` is the share of the
            running step, such as embedding.
        on_note: Is called with each remark, such as on how the data was read.
        **settings: Any flag of `camels fit`, as in ``backbone="resnet18.a1_in1k"``.

    Returns:
        The stage's scores as a mapping, with the ``model`` as an attribute.
    """
    with warnings.catch_warnings(), progress.following(on_progress):
        from camels_train.learner import commands
        from camels_train.store.fit_folder import FitFolder

        given, flags = _for_learner(data, test, weights, settings, FIT_FLAGS, "`camels fit`")
        return commands.fit(FitFolder(Path(run).expanduser()), given, flags, overwrite, on_note)


def learn(
    run: _Path,
    data: Any = None,
    *,
    test: Any = None,
    weights: Any = None,
    model: "Backbone | None" = None,
    method: "type[Method] | None" = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    on_progress: "Callable[[Progress], None] | None" = None,
    on_note: Callable[[str], None] | None = None,
    **settings: Any,
) -> "Results":
    """Teaches a finished run further data, without its old data, as a new stage in its folder.

    The arguments are those of `fit` or of `train`, whichever made the run, and the settings those
    of `camels learn`. Give ``model`` and ``method`` only if they were your own, since a run stores
    no code.
    """
    with warnings.catch_warnings():
        from camels_train.store.fit_folder import FitFolder

        if (folder := FitFolder(Path(run).expanduser())).holds_a_run():
            from camels_train import sharing
            from camels_train.distributed import current_ranks
            from camels_train.learner import commands

            of_train = {"method": method, "resume": resume, "overwrite": overwrite}
            of_train["tensorboard"] = tensorboard
            settings |= {name: value for name, value in of_train.items() if value}
            command = "A later stage of a run of `camels fit`"
            given, flags = _for_learner(data, test, weights, settings, MAY_CHANGE, command)
            with progress.following(on_progress), sharing.among(current_ranks()):
                editor = commands.Editor(folder, flags.get("device", "cpu"), model)
                return editor.learn(given, flags, on_note)

        if weights is not None:
            raise UserError("weights= is for a run of `camels fit`.")
        from camels_train.experiments.runs import session
        from camels_train.experiments.runs.folder import RunFolder

        parts = {"data": data, "test": test, "model": model, "method": method}
        callbacks = {"on_progress": on_progress, "on_note": on_note}
        request = _request(parts, settings, None, resume, overwrite, tensorboard, callbacks)
        return session.learn(RunFolder(Path(run).expanduser()), request)


def load(
    run: _Path,
    *,
    device: "str | torch.device" = "cpu",
    model: "Backbone | None" = None,
    stage: int | None = None,
) -> "Predictor":
    """The model in a run's folder. ``load(run).predict(x)`` gives labels and embeddings.

    Args:
        run: The run's folder.
        device: Where to predict.
        model: For a run with your own encoder, one of the same structure, to take the weights. If
            an estimator's encoder was a function, that function.
        stage: Counts from 1. By default it is the newest.
    """
    with warnings.catch_warnings():
        from camels_train.serving.opening import open_run

        return open_run(Path(run).expanduser(), str(device), model).model(stage)


def evaluate(
    run: _Path,
    data: Any,
    *,
    last: int | None = None,
    device: "str | torch.device" = "cpu",
    model: "Backbone | None" = None,
    **settings: Any,
) -> dict[str, Any]:
    """Scores every stage of a run on labelled data, and keeps the result for `camels report`.

    ``data`` is as for `fit`, and ``settings`` say how to read a file. ``last`` scores only
    that many of the newest stages. The rest is as for `load`.

    Returns:
        ``scores`` has each stage's accuracy on the classes that it knew, or its mean absolute
        error. For tags it is the micro F1, beside ``macro_scores``, and each tag's score is its F1.
        A score is None for a stage that was not scored, and ``stages`` numbers the others.
        ``classes`` has each class's ``name`` of today, ``rows``, ``learned_in`` and ``scores``, and
        ``groups`` the same for each stage's classes together. ``dropped`` counts the rows of the
        classes that it no longer answers, and ``never_seen`` those of all others. ``forgetting``
        is None where nothing tells it.
    """
    with warnings.catch_warnings():
        from camels_train.serving import evaluation
        from camels_train.serving.opening import open_run

        opened = open_run(Path(run).expanduser(), str(device), model)
        source = Path(data).expanduser() if isinstance(data, str | os.PathLike) else data
        found = evaluation.evaluate(opened, source, settings, last)
        evaluation.keep_for_the_report(opened, found)
        return found


def history(run: _Path) -> list[dict[str, Any]]:
    """The changes of a run of `fit`, the oldest first. It loads no model.

    Returns:
        For each stage, what its change returned: ``stage``, ``change``, ``time``, ``rows`` and so
        on. ``removed`` is None while its model is kept, and else says why that is gone.
        ``can_be_undone`` says whether `undo` reaches it, and ``summary`` what it did, in sentences.
    """
    with warnings.catch_warnings():
        from camels_train.learner.stored_history import read_manifest
        from camels_train.report.history import entries
        from camels_train.store.fit_folder import FitFolder

        folder = FitFolder(Path(run).expanduser())
        folder.require_a_run("history")
        return entries(read_manifest(folder))


def export(
    run: _Path,
    out: _Path | None = None,
    *,
    stage: int | None = None,
    model: "Backbone | None" = None,
    overwrite: bool = False,
) -> Path:
    """Writes a run's model as one ONNX file, by default model.onnx in its folder, and gives that.

    It needs the extra ``[export]``. ``stage`` and ``model`` are as for `load`.
    """
    path = Path(run, "model.onnx").expanduser() if out is None else Path(out).expanduser()
    with warnings.catch_warnings():
        from camels_train.serving import export as exporting

        exporting.export(load(run, model=model, stage=stage), path, overwrite)
    return path


def table(
    runs: Iterable[Mapping[str, Any] | _Path] | Mapping[str, Any] | _Path,
    *,
    format: Literal["text", "csv", "latex"] = "text",
) -> str:
    """Mean ± deviation in %, with a row for each set of runs that differ only in their seed.

    Args:
        runs: Results, or folders. A folder stands for all runs in it and below it.
        format: ``"csv"`` has means and deviations in columns of their own.
    """
    with warnings.catch_warnings():
        from camels_train.report.table import format_table

        is_one = isinstance(runs, Mapping | str | os.PathLike)
        return format_table([runs] if is_one else runs, format)  # type: ignore[arg-type,list-item]


def _as_flags(settings: dict[str, Any]) -> None:
    if settings.get("device") is not None:
        settings["device"] = str(settings["device"])
    for name in ("task_shares", "ignore_columns", "category_columns", "number_columns"):
        if isinstance(settings.get(name), list | tuple):
            settings[name] = ",".join(map(str, settings[name]))


def _for_learner(
    data: Any,
    test: Any,
    weights: Any,
    settings: dict[str, Any],
    allowed: Collection[str],
    command: str,
) -> "tuple[InMemory | None, dict[str, Any]]":
    """Any data that is no path, and the flags that were given."""
    from camels_train.data import InMemory

    flags = {name: value for name, value in settings.items() if value is not None}
    if isinstance(test, str | os.PathLike):
        flags["test_data"], test = test, None
    if isinstance(data, str | None) and not data:
        raise UserError("Give the data to learn from, with --data.")
    if not isinstance(data, str | os.PathLike):
        return InMemory(data, test, weights=weights), checked(flags, allowed, command) | {
            "data": FROM_PYTHON + "data"
        }
    if test is not None:
        raise UserError("test= must be a path, as data= is.")
    if weights is not None:
        raise UserError("A file holds its own weights: give weight_column=, and not weights=.")
    return None, checked(flags | {"data": data}, allowed, command)


def _request(
    parts: dict[str, Any],
    settings: dict[str, Any],
    out: _Path | None,
    resume: bool,
    overwrite: bool,
    tensorboard: bool,
    callbacks: dict[str, Any],
) -> "Request":
    from camels_train.experiments.runs.folder import RunFolder
    from camels_train.experiments.runs.request import Objects, Request

    _as_flags(settings)
    if resume and overwrite:
        raise UserError("Give --resume or --overwrite, not both.")
    if isinstance(parts["test"], str | os.PathLike):
        settings["test_data"], parts["test"] = parts["test"], None
    named = {key: part for key, part in parts.items() if isinstance(part, str | os.PathLike)}
    if ("data" in named or parts["data"] is None) and parts["test"] is not None:
        raise UserError("test= must be a path, unless data= is tensors, Datasets or a data frame.")
    return Request(
        {name: value for name, value in (named | settings).items() if value is not None},
        None if out is None else RunFolder(Path(out).expanduser()),
        resume,
        overwrite,
        Objects(**{key: part for key, part in parts.items() if key not in named}),
        tensorboard,
        **{name: callback for name, callback in callbacks.items() if callback is not None},
    )
