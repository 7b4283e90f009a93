"""The `camels` command. Torch is imported only when needed, so `camels --help` is instant."""

from typing import Any

import click

from camels_train.cli import terminal
from camels_train.cli.changes import forget, merge, rename, undo
from camels_train.cli.doctor import doctor
from camels_train.cli.evaluate import evaluate
from camels_train.cli.export import export
from camels_train.cli.fit import fit
from camels_train.cli.history import history
from camels_train.cli.learn import learn
from camels_train.cli.predict import predict
from camels_train.cli.report import report
from camels_train.cli.reproduce import reproduce
from camels_train.cli.serve import serve
from camels_train.cli.table import table
from camels_train.cli.train import train
from camels_train.errors import UserError, is_out_of_memory


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with terminal.guarded():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with terminal.guarded():
            try:
                return super().invoke(ctx)
            except UserError as error:
                raise click.ClickException(str(error)) from error
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                raise click.ClickException(
                    "Out of memory. Use a smaller batch, buffer or network."
                ) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="camels-ext")
def camels() -> None:
    """Continual learning by the CAMELS method."""


camels.add_command(fit)
camels.add_command(train)
camels.add_command(learn)
camels.add_command(undo)
camels.add_command(forget)
camels.add_command(rename)
camels.add_command(merge)
camels.add_command(history)
camels.add_command(predict)
camels.add_command(evaluate)
camels.add_command(export)
camels.add_command(serve)
camels.add_command(reproduce)
camels.add_command(table)
camels.add_command(report)
camels.add_command(doctor)
