"""`camels learn`."""

import contextlib
from pathlib import Path
from typing import Any

import click

from camels_train.cli import _training
from camels_train.errors import AlreadyLearned, UserError

_MAY_CHANGE = (
    *("data", "data_dir", "label_column", "task_column", "ignore_columns", "decimal"),
    *(
        "image_cache",
        "validation",
        "epochs",
        "batch_size",
        "lr",
        "lambda_man",
        "lambda_orth",
        "lambda_anchor",
    ),
    *("device", "precision", "backend"),
)


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@_training.setting_flags(only=_MAY_CHANGE)
@_training.run_flags
def learn(run: Path, resume: bool, overwrite: bool, tensorboard: bool, **settings: Any) -> None:
    """Teach a finished run a further task, new classes included, without its old data.

    The result is a new stage, in RUN/stage-N, and earlier stages stay as they are. Settings come
    from the run, except that --epochs suits the new data, and --device and --decimal start anew.
    --resume and --overwrite apply to a stage that is unfinished.
    """
    given, existing = _training.given(settings), _training.on_existing(resume, overwrite)

    from camels_train.runs import Request
    from camels_train.storage import RunFolder
    from camels_train.team import joined

    root = RunFolder(run)

    def find_stages() -> tuple[RunFolder, dict[str, Any]]:
        finished = root.finished_stages()
        if finished == 0:
            raise UserError(f"{run} holds no finished run. Finish it with `camels train --resume`.")
        if root.read_results()["earlier_tasks"]:
            raise UserError(f"{run} is a stage of a run. Give the run's own folder.")
        if (orphan := root.stage(finished + 2)).holds_a_run():
            raise UserError(
                f"{orphan.path} follows a stage that is gone. Remove it, or restore that."
            )
        stage = root.stage(finished + 1)
        if "data" not in given and not stage.holds_a_run():
            raise UserError(f"{run} has no unfinished stage. Give the new task's data with --data.")
        if "data" not in given and not resume:
            raise UserError(
                f"{stage.path} is unfinished. Give --resume, or --data and --overwrite."
            )
        return stage, root.stage(finished).read_checkpoint()

    with joined() as team, contextlib.ExitStack() as stack:
        team.on_leader(lambda: stack.enter_context(root.claimed()))
        stage, earlier = team.on_leader(find_stages)
        request = Request(given, stage, existing, earlier, tensorboard, team)
        try:
            results = _training.run_and_show(request, "--resume")
        except AlreadyLearned as finished:
            if not resume:
                raise
            click.echo(f"{finished} There is nothing to resume.")
            return
    if team.is_leader:
        added = results["output_names"][len(earlier["output_names"]) :]
        click.echo(f"New classes: {', '.join(added) or 'none'}")
        click.echo("To score earlier tasks, give `camels predict` a labelled file of theirs.")
