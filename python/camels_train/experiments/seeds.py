"""One run for each of several seeds."""

import re
from dataclasses import replace
from pathlib import Path

from camels_train.config.options import Option
from camels_train.config.settings import FLAGS, FROM_PYTHON, Settings
from camels_train.config.stored import from_stored
from camels_train.data import limits
from camels_train.engine.distributed import current_ranks
from camels_train.errors import UserError
from camels_train.runs import session
from camels_train.runs.folder import RunFolder
from camels_train.runs.request import Request
from camels_train.runs.results import Results


def _folder(out: Path, seed: int) -> RunFolder:
    return RunFolder(out / f"seed-{seed}")


def _settings_to_resume(out: Path, given: Settings) -> Settings:
    """Those of the first seed, for the seeds that have not begun."""
    names = (re.fullmatch(r"seed-(\d+)", path.name) for path in out.glob("seed-*"))
    for seed in sorted(int(name[1]) for name in names if name):
        folder = _folder(out, seed)
        source = folder.replacement if folder.replacement.holds_a_run() else folder
        if source.holds_a_run() and seed >= int(given.get("seed", 0)):
            stored = from_stored(source.read_checkpoint()["config"])
            return {k: v for k, v in stored.items() if not str(v).startswith(FROM_PYTHON)}
    return {}


def _prepare(request: Request, count: int) -> Settings:
    """Refuses now what would otherwise stop a later seed. Gives what is left to the folder."""
    if request.folder is None:
        return {}
    out = request.folder.path
    if request.folder.is_occupied():
        raise UserError(f"{out} holds a single run, or files of its names. Choose another --out.")
    if request.existing == "resume":
        stored = _settings_to_resume(out, request.settings)
        if not stored and not request.settings and not request.objects.names():
            raise UserError(f"{out} holds nothing to resume. Give the run's flags again.")
        return stored
    first = int(request.settings.get("seed", 0))
    for folder in (_folder(out, seed) for seed in range(first, first + count)):
        folder.refuse_others_files()
        if request.existing == "refuse" and folder.is_occupied():
            raise UserError(
                f"{folder.path} already holds a run. Continue with --resume, replace it with "
                "--overwrite, or choose another --out."
            )
    return {}


def train_seeds(request: Request, count: int) -> list[Results]:
    """Counts on from the given seed. In a folder, each run is in seed-N."""
    count = Option(kind=int, at_least=1).checked("--seeds", count)
    limits.check_flag("--seeds", count, limits.SEEDS)
    if "seed" in request.settings:
        FLAGS["seed"].checked("--seed", request.settings["seed"])
    ranks = current_ranks()
    stored = ranks.on_leader(lambda: _prepare(request, count))
    first = int((stored | request.settings).get("seed", 0))
    runs = []
    for seed in range(first, first + count):
        own = replace(
            request,
            settings=stored | request.settings | {"seed": seed},
            folder=request.folder and _folder(request.folder.path, seed),
            names_unused=seed == first and not stored,
        )
        runs.append(session.train(own))
        if ranks.is_leader:
            request.on_note(f"Seed {seed}: average accuracy {runs[-1]['average_accuracy']:.2%}")
    return runs
