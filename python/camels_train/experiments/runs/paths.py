"""A run is shared, so a finished one holds no absolute path.

Its results keep a path's last name. Its checkpoint keeps the way from the run's folder, by which
--resume still finds the data. An unfinished checkpoint keeps the whole path, so that it may move.
"""

import os
import re
from pathlib import Path
from typing import Any

from camels_train.config.settings import PATHS, without_folders

_FROM_THE_RUN = "<run>/"
_FOLDERS_IN_A_SENTENCE = re.compile(r"(?<![\w.:/])/(?:[^/:()\n]+/)+")


def shortened(results: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {"config": without_folders(results["config"])}
    if detail := results.get("backend_detail"):  # it may quote a loader's or a compiler's error
        changes["backend_detail"] = _FOLDERS_IN_A_SENTENCE.sub("", detail)
    return results | changes


def relative(config: dict[str, Any], run: Path) -> dict[str, Any]:
    """``run`` is absolute."""
    changed = dict(config)
    for name in PATHS:
        path = Path(config[name])
        if path.anchor == run.anchor:  # it is absolute, and on the run's drive
            way = os.path.relpath(path.parent.resolve() / path.name, run)
            changed[name] = _FROM_THE_RUN + way
    return changed


def absolute(config: dict[str, Any], run: Path) -> dict[str, Any]:
    """Undoes `relative`."""
    changed = dict(config)
    for name in PATHS:
        if config[name].startswith(_FROM_THE_RUN):
            changed[name] = os.path.normpath(run / config[name].removeprefix(_FROM_THE_RUN))
    return changed
