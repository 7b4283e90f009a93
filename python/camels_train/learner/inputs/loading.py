"""Loading a model from a hub or a folder. None of them runs code of its own."""

import contextlib
import textwrap
from collections.abc import Iterator
from pathlib import Path

from camels_train.errors import UserError, is_out_of_memory, require_extra


@contextlib.contextmanager
def loading(name: str, what: str) -> Iterator[str]:
    """Gives the name that the libraries take, and explains any failure."""
    require_extra("pretrained", f"A model of {what}", "timm", "sentence_transformers")
    folder = Path(name).expanduser()
    if not folder.is_dir() and (folder.exists() or name.startswith((".", "/", "~"))):
        raise UserError(f"--backbone must be a model's name or a folder, and {name} is no folder.")
    try:
        yield str(folder.resolve()) if folder.is_dir() else name
    except UserError:
        raise
    except Exception as error:  # each library, and the hub's client, has its own types
        if is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs code from its own repository, and camels never runs such code. "
                "Choose another --backbone."
            ) from error
        advice = (
            "The folder must hold a model as timm, transformers or sentence-transformers saves it."
            if folder.is_dir()
            else f"Check that the name is that of a model of {what}, and check the connection. "
            "Set HF_TOKEN if the model is private. "
            "Without a network, get it elsewhere with `hf download NAME --local-dir FOLDER`, and "
            "give that folder as --backbone."
        )
        cause = textwrap.shorten(str(error), 300) or type(error).__name__
        raise UserError(
            f"Could not load {name} as an encoder of {what}. {advice}\nThe cause: {cause}"
        ) from error


@contextlib.contextmanager
def quiet_if_local(name: str | Path) -> Iterator[None]:
    """Keeps transformers' progress bars out of the output, except while it downloads."""
    from transformers.utils import logging

    is_silenced = Path(name).is_absolute() and logging.is_progress_bar_enabled()
    if is_silenced:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if is_silenced:
            logging.enable_progress_bar()
