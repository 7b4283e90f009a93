"""A run's folder: which files are ours, where its stages and seeds are, and how they are read."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from camels_train.errors import UserError
from camels_train.experiments.migration import RESULTS_VERSION, upgrade_results
from camels_train.experiments.runs import checkpoints, paths
from camels_train.experiments.stored import from_stored
from camels_train.metrics import measure_of
from camels_train.store import files, manifest, outputs
from camels_train.store.lock import locked

_EMBEDDINGS_VERSION = 1
_SEEDS_VERSION = 1
_RESULTS = (
    *("backend", "earlier_tasks", "task_names", "output_names", "losses"),
    *("forgetting", "backward_transfer"),
)
OVERWRITE = "camels-overwrite"  # the stem of the folder that --overwrite works in
MOVING_IN = f"{OVERWRITE}.finished"  # its name while its files move to their usual places
# What each of our files has near its start, even if it is damaged further on.
_SIGNATURES = {
    "results.json": re.compile(rb"format_version.*rotation_step", re.DOTALL),
    "checkpoint.pt": re.compile(rb"format_version.*rotation_step", re.DOTALL),
    "embeddings.pt": re.compile(rb"format_version.*expert", re.DOTALL),
    "metrics.jsonl": re.compile(rb'\A(\Z|\{"format_version": \d+, "step": \d+, "task")'),
}
_SIGNATURE_BYTES = 2**14


def _is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    with files.reading(file), file.open("rb") as content:
        return bool(_SIGNATURES[file.name].search(content.read(_SIGNATURE_BYTES)))


def _number_in(path: Path, kind: str) -> int | None:
    name = re.fullmatch(rf"{kind}-(0|[1-9]\d*)", path.name)
    return int(name[1]) if name else None


class RunFolder:
    """Its manifest is results.json: a run is finished from the moment at which that is written."""

    def __init__(self, path: Path, moving_to: Path | None = None) -> None:
        """With ``moving_to``, a file that has left ``path`` already is read from there."""

        def place_of(name: str) -> Path:
            return moving_to / name if moving_to and not (path / name).exists() else path / name

        self.path = path
        self.results_file = path / "results.json"
        self.checkpoint_file = place_of("checkpoint.pt")
        self.embeddings_file = place_of("embeddings.pt")
        self.metrics_file = path / "metrics.jsonl"
        self.tensorboard_folder = path / "tensorboard"
        self._seeds_file = path / "seeds.json"  # the manifest of a replacement for several seeds

    def holds_a_run(self) -> bool:
        return self.results_file.exists() or self.checkpoint_file.exists()

    def is_finished(self) -> bool:
        return self.results_file.exists()

    def is_occupied(self) -> bool:
        """Whether anything is here that a new run would replace."""
        has_a_run = self.current().holds_a_run() or self.replacement.holds_a_run()
        return has_a_run or bool(self.later_stages())

    def holds_seeds(self) -> bool:
        """Whether this is a folder of --seeds, as opposed to a single run's."""
        return not self.holds_a_run() and bool(self.seeds() or self.replacement.seeds())

    def _numbers(self, kind: str) -> list[int]:
        numbers = (_number_in(path, kind) for path in self.path.glob(f"{kind}-*"))
        return sorted(number for number in numbers if number is not None)

    def stage(self, number: int) -> "RunFolder":
        """The first stage is the run itself. `camels learn` adds the others inside it."""
        return self if number == 1 else RunFolder(self.path / f"stage-{number}")

    def later_stages(self) -> dict[int, "RunFolder"]:
        """All that hold a run, in order, whether or not they follow one another."""
        stages = {number: self.stage(number) for number in self._numbers("stage") if number > 1}
        return {number: stage for number, stage in stages.items() if stage.current().holds_a_run()}

    def has_a_stages_name(self) -> bool:
        return (_number_in(self.path.resolve(), "stage") or 0) > 1

    def is_a_later_stage(self) -> bool:
        """Whether this is where another run has, or would have, one of its later stages."""
        return self.has_a_stages_name() and RunFolder(self.path.resolve().parent).holds_a_run()

    def seed(self, number: int) -> "RunFolder":
        return RunFolder(self.path / f"seed-{number}")

    def seeds(self) -> dict[int, "RunFolder"]:
        """All that hold a run, in order."""
        numbers = {*self._numbers("seed"), *(self.committed() or self)._numbers("seed")}
        seeds = {number: self.seed(number) for number in sorted(numbers)}
        return {number: seed for number, seed in seeds.items() if seed.current().holds_a_run()}

    @property
    def replacement(self) -> "RunFolder":
        """Where --overwrite trains, so that this run stays whole until the new one is finished."""
        return RunFolder(self.path / f"{OVERWRITE}.partial")

    def committed(self) -> "RunFolder | None":
        """The replacement, from the moment at which its manifest is written until it has moved."""
        if (self.path / MOVING_IN).exists():
            return RunFolder(self.path / MOVING_IN)
        new = self.replacement
        return new if new.is_finished() or new._seeds_file.exists() else None

    def current(self) -> "RunFolder":
        """What to read: a committed replacement of this run or of its set of seeds, else itself."""
        new, path = self.committed(), self.path.absolute()
        if _number_in(path, "seed") is not None and (seeds := RunFolder(path.parent).committed()):
            in_the_set = RunFolder(seeds.path / path.name)
            new = in_the_set if in_the_set.is_finished() else new
        return RunFolder(new.path, moving_to=self.path) if new and new.is_finished() else self

    def own_files(self) -> list[Path]:
        """In the order to remove them: results mark a run as finished, and go first."""
        events = sorted(self.tensorboard_folder.glob("events.out.tfevents.*"))
        rest = self.embeddings_file, *events, self.metrics_file, self.checkpoint_file
        return [file for file in (self.results_file, *rest) if file.exists()]

    def written_files(self) -> list[Path]:
        """Those files of our names that we wrote, by their content."""
        return [file for file in self.own_files() if file.name in _SIGNATURES and _is_ours(file)]

    def refuse_seeds(self) -> None:
        if self.holds_seeds():
            raise UserError(f"{self.path} holds several seeds. Give the folder of one: seed-N.")

    def refuse_others_files(self) -> None:
        """Files of our names are ours only in a folder that is known to be a run's."""
        present, ours = self.own_files(), self.written_files()
        if self.current() is not self or any(f.stat().st_size for f in ours):
            return
        if others := [file for file in present if file not in ours]:
            raise UserError(
                f"{others[0]} was not written by camels, and a run there would replace it. "
                "Move it away, or choose another --out."
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Also removes the files that a killed command left half written."""
        with locked(self.path):
            for folder in (self, self.replacement, *map(self.stage, self._numbers("stage"))):
                for name in _SIGNATURES if folder.path.is_dir() else ():
                    files.remove(folder.path / (name + files.PARTIAL))
            yield

    def with_stages(self) -> list[Path]:
        return [self.path, *(stage.path for stage in self.later_stages().values())]

    def write_seeds(self, seeds: range) -> None:
        """In a replacement. From then on it stands for the seeds of the folder that it is in."""
        old_seeds = RunFolder(self.path.parent).seeds().values()
        replaced = [path for seed in old_seeds for path in seed.with_stages()]
        content = {"format_version": _SEEDS_VERSION, "seeds": list(seeds)}
        with outputs.outdated(replaced, is_replaced=True) as outdated:
            manifest.commit(self._seeds_file, content, outdated)

    def write_results(self, results: dict[str, Any], outdated: Iterable[Path] = ()) -> None:
        manifest.commit(self.results_file, results, outdated)

    def shorten_paths(self) -> None:
        """Earlier releases recorded the data's whole path. Nothing else changes."""
        stored = manifest.read(self.results_file, RESULTS_VERSION, ["config"])
        if paths.shortened(stored) != stored:
            self.write_results(paths.shortened(stored))
        outputs.shorten_path_in_evaluation(self.path)

    def read_results(self) -> dict[str, Any]:
        stored = manifest.read(self.results_file, RESULTS_VERSION, _RESULTS)
        with files.reading(self.results_file):
            results = paths.shortened(upgrade_results(stored))
            from_stored(results["config"])
            measure = measure_of(results)
            for key in (measure.matrix, measure.average, "parent", "digests"):
                if key not in results:
                    raise KeyError(key)
        return results

    def write_checkpoint(self, state: checkpoints.Checkpoint) -> None:
        checkpoints.write(self.checkpoint_file, state)

    def _final_place(self) -> Path:
        """Where this run is once no replacement is pending."""
        parts = self.path.resolve().parts
        return Path(*(part for part in parts if not part.startswith(f"{OVERWRITE}.")))

    def finish_checkpoint(self, state: checkpoints.Checkpoint) -> None:
        """Writes the last one again, if it holds an absolute path."""
        config = paths.relative(state["config"], self._final_place())
        if config != state["config"]:
            checkpoints.write(self.checkpoint_file, state | {"config": config})

    def read_checkpoint(self) -> checkpoints.Checkpoint:
        state = checkpoints.read(self.checkpoint_file)
        return state | {"config": paths.absolute(state["config"], self._final_place())}

    def write_embeddings(self, embeddings: dict[str, Any]) -> None:
        content = {"format_version": _EMBEDDINGS_VERSION, **embeddings}
        files.write_archive(self.embeddings_file, content)

    def read_embeddings(self) -> dict[str, Any]:
        content = files.read_archive(self.embeddings_file, _EMBEDDINGS_VERSION)
        with files.reading(self.embeddings_file):
            return {key: content[key] for key in ("expert", "final", "labels")}
