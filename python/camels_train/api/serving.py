"""Serving a run over HTTP."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from camels_train.config.serving import ServeSettings
from camels_train.config.settings import flag
from camels_train.errors import UserError, require_extra


def serve(
    run: str | os.PathLike[str],
    *,
    model: Any = None,
    on_note: Callable[[str], None] | None = None,
    **settings: Any,
) -> None:
    """Keeps a run's model in memory, and predicts, learns and forgets over HTTP until Ctrl-C.

    It needs the extra ``[serve]``. Changes need a token, from ``token_file`` or from the variable
    CAMELS_TOKEN, and so does every request on any address but loopback.

    Args:
        run: The run's folder.
        model: For a run with your own module as its encoder, one of the same structure.
        on_note: Is called with each remark, such as the address once it listens.
        **settings: Any flag of `camels serve`, as in ``port=8080``.
    """
    require_extra("serve", "Serving", "fastapi", "fastapi_offline", "uvicorn")
    with warnings.catch_warnings():
        from camels_train.serving.http import server

        server.serve(Path(run).expanduser(), _checked(settings), model, on_note or (lambda _: None))


def _checked(given: dict[str, Any]) -> ServeSettings:
    declared = ServeSettings.declared()
    values = {name: each.default for name, each in declared.items()}
    for name, value in given.items():
        if name not in declared:
            raise UserError(f"There is no setting {name!r}. There are: {', '.join(declared)}.")
        if value is not None:
            value = str(value) if name == "device" else value
            values[name] = declared[name].checked(flag(name), value)
    return ServeSettings.pick(values)
