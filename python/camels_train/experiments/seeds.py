"""One run for each of several seeds."""

import contextlib
from dataclasses import replace

from camels_train.config.options import Option
from camels_train.config.settings import FLAGS, FROM_PYTHON, Settings
from camels_train.data import limits
from camels_train.distributed import current_ranks
from camels_train.errors import Diverged, UserError
from camels_train.experiments.runs import replacing, session
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.runs.request import Request
from camels_train.experiments.stored import from_stored
from camels_train.metrics import measure_of
from camels_train.results import Results
from camels_train.store.fit_folder import FitFolder


def _settings_to_resume(out: RunFolder, request: Request) -> Settings:
    """Those of the first seed, for the seeds that have not begun."""
    for seed, folder in out.seeds().items():
        if seed >= int(request.settings.get("seed", 0)):
            source = folder.replacement if folder.replacement.holds_a_run() else folder.current()
            stored = from_stored(source.read_checkpoint()["config"])
            return {k: v for k, v in stored.items() if not str(v).startswith(FROM_PYTHON)}
    request.refuse_bare_resume(out)
    return {}


def _refuse_what_would_stop_a_seed(out: RunFolder, seeds: range, request: Request) -> None:
    for folder in map(out.seed, seeds):
        for stage in (folder, *folder.later_stages().values()):
            stage.refuse_others_files()
        if folder.is_occupied() and not request.resume and not request.overwrite:
            raise UserError(
                f"{folder.path} already holds a run. Continue with --resume, replace it with "
                "--overwrite, or choose another --out."
            )


def _refuse_leftovers(present: dict[int, RunFolder], seeds: range) -> None:
    """Old seeds beside new ones would pass for one experiment."""
    for number, folder in present.items():
        if number not in seeds:
            raise UserError(
                f"{folder.path} would be left over from the run before. Delete it, or give a "
                "--seed and --seeds that cover it."
            )


def _seeds(settings: Settings, count: int) -> range:
    first = int(settings.get("seed", 0))
    return range(first, first + count)


def _prepare(request: Request, count: int, locks: contextlib.ExitStack) -> tuple[bool, Settings]:
    """Whether the seeds replace earlier ones, and the stored settings that they go on with."""
    out, is_resumed = request.folder, request.resume
    if out is None:
        return False, {}
    FitFolder(out.path).refuse_training()
    if out.is_occupied() and not (is_resumed and out.seeds()):
        raise UserError(
            f"{out.path} holds a single run, or files of its names. Choose another --out."
        )
    is_overwritten = request.overwrite and out.holds_seeds()
    if is_overwritten or out.replacement.seeds() or out.committed():
        locks.enter_context(out.claimed())
        replacing.move_in(out)
    is_replacing = is_overwritten or (is_resumed and bool(out.replacement.seeds()))
    source = out.replacement if is_replacing else out
    stored = _settings_to_resume(source, request) if is_resumed else {}
    seeds = _seeds(stored | request.settings, count)
    _refuse_what_would_stop_a_seed(out, seeds, request)
    if is_replacing:
        _refuse_leftovers(out.seeds() | (source.seeds() if is_resumed else {}), seeds)
    if is_overwritten:
        replacing.discard(out.replacement)
    return is_replacing, stored


def _commit(out: RunFolder, seeds: range) -> None:
    out.replacement.write_seeds(seeds)
    replacing.move_in(out)


def train_seeds(request: Request, count: int) -> list[Results]:
    """Counts on from the given seed. In a folder, each run is in seed-N."""
    count = Option(kind=int, at_least=1).checked("--seeds", count)
    limits.check_flag("--seeds", count, limits.SEEDS)
    if "seed" in request.settings:
        FLAGS["seed"].checked("--seed", request.settings["seed"])
    ranks, out, runs = current_ranks(), request.folder, []
    with contextlib.ExitStack() as locks:
        is_replacing, stored = ranks.on_leader(lambda: _prepare(request, count, locks))
        replaced = out if is_replacing else None
        target = replaced.replacement if replaced else out
        seeds = _seeds(stored | request.settings, count)
        for seed in seeds:
            own = replace(
                request,
                settings=stored | request.settings | {"seed": seed},
                folder=target and target.seed(seed),
                names_unused=seed == seeds[0] and not stored,
            )
            try:
                runs.append(session.train(own))
            except Diverged:
                if replaced and ranks.is_leader:
                    replacing.discard(replaced.replacement)
                raise
            runs[-1].folder = out.seed(seed).path if out else None
            if ranks.is_leader:
                measure = measure_of(runs[-1])
                average = measure.amount(runs[-1][measure.average])
                request.on_note(f"Seed {seed}: average {measure.name} {average}")
        if replaced:
            ranks.on_leader(lambda: _commit(replaced, seeds))
    return runs
