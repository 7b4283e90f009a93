"""`camels learn`."""

from pathlib import Path
from typing import Any

import click

from camels_train import api
from camels_train.cli import _flags, _running, display
from camels_train.config.settings import FOR_A_LATER_STAGE
from camels_train.errors import AlreadyLearned


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@_flags.setting_flags(only=FOR_A_LATER_STAGE)
@_flags.later_fit_flags
@_flags.run_flags
def learn(run: Path, **flags: Any) -> None:
    """Teach a run further data, new classes included, without its old data.

    The result is a new stage, and earlier stages stay as they are. Settings come from the run,
    but --device and the flags that describe one file (such as --decimal and --encoding) start anew.

    In a run of `camels train`, the stage is RUN/stage-N, --epochs suits the new data, and --resume
    and --overwrite apply to a stage that is unfinished.
    """
    from camels_train.distributed import joined
    from camels_train.learner.summary import CANNOT_KNOW
    from camels_train.messages import listed
    from camels_train.store.fit_folder import FitFolder

    with joined() as ranks:
        if FitFolder(run).holds_a_run():
            with _running.showing_progress(ranks.is_leader, None) as callbacks:
                results = api.learn(run, **_flags.given(flags), **callbacks)
            if ranks.is_leader:
                display.show_stage(results)
            return
        try:
            with _running.showing_progress(ranks.is_leader, "--resume") as callbacks:
                results = api.learn(run, **_flags.given(flags), **callbacks)
        except AlreadyLearned as finished:
            if not flags["resume"]:
                raise
            click.echo(f"{finished} There is nothing to resume.")
            return
    if ranks.is_leader:
        from camels_train.experiments.runs.folder import RunFolder
        from camels_train.experiments.runs.stages import read_chain

        display.show_results(results)
        click.echo(f"Results: {results.folder}/results.json")
        known = read_chain(RunFolder(run)).finished[-2].read_results()["output_names"]
        if results["config"]["target"] == "classes":
            click.echo(f"New classes: {listed(results['output_names'][len(known) :]) or 'none'}")
        click.echo(
            f"Earlier stages: the figures above do not say what happened to them. {CANNOT_KNOW}"
        )
