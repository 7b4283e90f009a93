"""Several runs in one table, with a row for each set of runs that differ only in their seed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from camels_train.config.settings import Settings, shown
from camels_train.errors import UserError
from camels_train.experiments.migration import upgrade_results
from camels_train.experiments.runs.folder import OVERWRITE, RunFolder
from camels_train.experiments.runs.stages import warn_if_stray
from camels_train.experiments.stored import CIRCUMSTANCES, from_stored
from camels_train.metrics import Measure, shared_measure
from camels_train.report import cells

Record = Mapping[str, Any]
Run = Record | str | os.PathLike[str]

# These say what was measured. The others differ between methods anyway, by their defaults.
_EXPERIMENT = (
    *("data", "scenario", "protocol", "tasks", "task_shares", "rotation_step", "validation"),
    *("earlier_tasks", "stream", "model", "width", "hidden_dim", "latent_dim"),
    *("epochs", "batch_size", "augment", "test_data", "label_column", "time_column", "time_order"),
)


@dataclass
class _Row:
    settings: Settings
    by_seed: dict[int, Record] = field(default_factory=dict)

    def figures(self, measure: Measure) -> list[list[str]]:
        """Of each summary, the mean, and for several seeds the deviation."""
        values = ([record[key] for record in self.by_seed.values()] for key in _summaries(measure))
        return [
            [measure.number(figure) for figure in cells.mean_and_any_deviation(own)]
            for own in values
        ]


def _summaries(measure: Measure) -> tuple[str, ...]:
    return measure.average, "forgetting", "backward_transfer"


def _folders(path: Path, in_a_run: bool = False) -> Iterator[RunFolder]:
    """The run at ``path`` and all that are below it, without their later stages."""
    folder = RunFolder(path).current()
    # Users keep their own files in a run's folder, and some have the names of ours.
    is_run = folder.holds_a_run() and (not in_a_run or bool(folder.written_files()))
    if is_run and not folder.is_finished():
        raise UserError(f"{path} is unfinished. Finish it with --resume, or name the other runs.")
    if is_run:
        warn_if_stray(RunFolder(path))
        yield folder
    seeds = [seed.path for seed in RunFolder(path).seeds().values()]  # some may be moving in
    for inner in sorted({*path.glob("*/"), *seeds}):
        is_part_of_a_run = inner.match(f"{OVERWRITE}.*") or RunFolder(inner).is_a_later_stage()
        if not inner.is_symlink() and not is_part_of_a_run:
            yield from _folders(inner, in_a_run or is_run)


def _records(runs: Iterable[Run], seen: set[Path]) -> Iterator[Record]:
    for run in runs:
        if isinstance(run, Mapping):
            yield upgrade_results(run)
            continue
        if isinstance(run, list | tuple):  # as `seeds=` gives
            yield from _records(run, seen)
            continue
        if not isinstance(run, str | os.PathLike):
            raise UserError(f"Each run must be results or a folder, got a {type(run).__name__}.")
        folders = list(_folders(Path(run).expanduser()))
        if not folders:
            raise UserError(f"{run} holds no run of `camels train`, which a table compares.")
        yield from (f.read_results() for f in folders if f.path.resolve() not in seen)
        seen.update(folder.path.resolve() for folder in folders)


def _version(record: Record, part: str) -> tuple[str, int, str | None]:
    return record["config"][part], record["earlier_tasks"], record["digests"][part]


def _names(records: list[Record], part: str) -> dict[tuple[str, int, str | None], str]:
    """Numbers the different data sets, or models, that go by one name."""
    versions = [v for v in dict.fromkeys(_version(record, part) for record in records) if v[2]]
    numbered = {}
    for version in versions:
        namesakes = [other for other in versions if other[:2] == version[:2]]
        if len(namesakes) > 1:
            numbered[version] = f"{version[0]} ({namesakes.index(version) + 1})"
    return numbered


def _rows(records: list[Record]) -> list[_Row]:
    rows: list[_Row] = []
    names = {part: _names(records, part) for part in ("data", "model")}
    for record in records:
        stored = from_stored(record["config"])
        settings = {k: v for k, v in stored.items() if k not in {*CIRCUMSTANCES, "seed"}}
        settings["earlier_tasks"] = record["earlier_tasks"]
        for part, numbered in names.items():
            settings[part] = numbered.get(_version(record, part), settings[part])
        seed = stored["seed"]
        # A seed that comes twice is another experiment, or would make the deviation too small.
        row = next((r for r in rows if r.settings == settings and seed not in r.by_seed), None)
        if row is None:
            rows.append(row := _Row(settings))
        row.by_seed[seed] = record
    if not rows:
        raise UserError("A table needs at least one run.")
    return rows


def _differing(rows: list[_Row]) -> list[str]:
    def varies(name: str, among: Iterable[_Row]) -> bool:
        return len({row.settings.get(name) for row in among}) > 1

    methods = {row.settings["method"] for row in rows}
    alike = [[row for row in rows if row.settings["method"] == method] for method in methods]
    return [
        name
        for name in dict.fromkeys(name for row in rows for name in row.settings)
        if any(varies(name, among) for among in ([rows] if name in _EXPERIMENT else alike))
    ]


def _as_csv(labels: list[list[str]], rows: list[_Row], measure: Measure) -> str:
    headings = (f"{name}{end}" for name in _summaries(measure) for end in ("", "_deviation"))
    lines = [[*labels[0], *headings]]
    for label, row in zip(labels[1:], rows, strict=True):
        lines.append([*label, *(f for own in row.figures(measure) for f in [*own, ""][:2])])
    return cells.as_csv(lines)


def _as_text(lines: list[list[str]], left: int) -> str:
    lines = [list(map(cells.escaped, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = [
        [f"{cell:{'<' if i < left else '>'}{widths[i]}}" for i, cell in enumerate(line)]
        for line in lines
    ]
    return "".join("  ".join(line) + "\n" for line in aligned)


def _as_latex(lines: list[list[str]], left: int) -> str:
    heading, *body = (" & ".join(map(cells.for_latex, line)) + r" \\" for line in lines)
    begin = rf"\begin{{tabular}}{{{'l' * left}{'r' * (len(lines[0]) - left)}}}"
    return "\n".join([begin, r"\hline", heading, r"\hline", *body, r"\hline", "\\end{tabular}\n"])


def format_table(runs: Iterable[Run], form: str) -> str:
    if form not in ("text", "csv", "latex"):
        raise UserError(f"format must be text, csv or latex, got {form}.")
    rows = _rows(list(_records(runs, seen=set())))
    measure = shared_measure(record for row in rows for record in row.by_seed.values())
    columns = ["method", *_differing(rows)]
    labels = [[*columns, "seeds"]] + [
        [*(shown(row.settings.get(name, "")) for name in columns), str(len(row.by_seed))]
        for row in rows
    ]
    if form == "csv":
        return _as_csv(labels, rows, measure)
    figures = [[measure.title, "forgetting", "backward transfer"]] + [
        [" ± ".join(own) for own in row.figures(measure)] for row in rows
    ]
    lines = [label + own for label, own in zip(labels, figures, strict=True)]
    return (_as_text if form == "text" else _as_latex)(lines, len(columns))
