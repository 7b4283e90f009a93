"""`camels doctor`."""

import importlib.metadata

import click


@click.command()
def doctor() -> None:
    """Say which back ends are built and usable, and check those against the reference."""
    import torch

    from camels_ext.backends import native_status
    from camels_train.experiments.engine.self_check import TOLERANCE, largest_error

    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    version = importlib.metadata.version("camels-ext")
    click.echo(f"camels-ext {version}, torch {torch.__version__} ({cuda})")
    click.echo("reference: usable on every device")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    healthy = True
    for device in ["cpu", *(gpus or ["cuda"])]:
        status = native_status(device)
        if not status.usable:
            click.echo(
                f"{device}: {'built, not usable' if status.built else 'not built'}: {status.detail}"
            )
            continue
        try:
            error = largest_error(device)
            passed, finding = error <= TOLERANCE, f"largest relative error {error:.1e}"
        except RuntimeError as failure:
            passed, finding = False, str(failure)
        verdict = "matches the reference" if passed else "FAILED its check"
        click.echo(f"{device}: built, usable ({status.detail}); {verdict} ({finding})")
        healthy &= passed
    if not healthy:
        raise click.ClickException(
            'Use backend="reference" on that device, and report this output.'
        )
