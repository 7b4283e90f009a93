"""What other commands make of a run and keep in its folder: the export, the scores, the report.

Those that a change outdates are removed just before the manifest is swapped. So no crash can leave
them beside a model that they do not describe. A file is known to be ours by its content.
"""

import contextlib
import json
import mmap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from camels_train.config.settings import shown
from camels_train.store import files

EXPORT, EVALUATION, REPORT = "model.onnx", "evaluation.json", "report"
SOFTWARE = "camels report"  # in the metadata of each figure

# For each suffix, what our files have near their start, and what they have anywhere.
_SIGNATURES = {
    ".onnx": (b"\x12\x07pytorch", b"camels_format_version"),  # a tool that converts it signs anew
    ".json": (b"camels_evaluation", b""),
    ".html": (b"<title>CAMELS report", b""),
    ".png": (SOFTWARE.encode(), b""),
}
_START_BYTES = 512


def is_ours(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    at_the_start, anywhere = _SIGNATURES[path.suffix]
    with (
        files.reading(path),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return at_the_start in content[:_START_BYTES] and content.rfind(anywhere) >= 0


def _may_remove(path: Path) -> bool:
    return not path.is_symlink() and is_ours(path)


def _report(folder: Path) -> list[Path]:
    report = folder / REPORT
    figures = ("theorem.png", "comparison.png", "run[0-9]*-*.png")
    drawn = [path for pattern in figures for path in sorted(report.glob(pattern))]
    return [report / "report.html", *drawn]


@contextlib.contextmanager
def outdated(
    folders: Sequence[Path], is_replaced: bool, removes_stages: bool = False
) -> Iterator[list[Path]]:
    """Gives the files to remove with the swap, and says afterwards what became of them.

    A further stage outdates the export and the report. Scores stay true of the stages they name,
    but go when stages are removed, since they may name a class that went with those.
    """
    exports = [folder / EXPORT for folder in folders if (folder / EXPORT).exists()]
    others = [path for folder in folders for path in _report(folder)]
    if is_replaced or removes_stages:
        others += [folder / EVALUATION for folder in folders]
    ours = list(filter(_may_remove, exports + others))
    yield ours

    old = "the run that was replaced" if is_replaced else "the model as it was before"
    sentences = [
        f"{path} was removed, as it held {old}. Run `camels export` again."
        if path in ours
        else f"If {path} is of {old}, make it anew. It stays, as camels did not write it."
        for path in exports
    ]
    sentences += [
        f"{path} was removed, as it showed {old}. Run `camels report` again."
        for path in ours
        if path.suffix == ".html"
    ]
    for folder in folders:
        with contextlib.suppress(OSError):  # unless it is empty now
            (folder / REPORT).rmdir()
    for sentence in sentences:
        warnings.warn(sentence, stacklevel=1)


def shorten_path_in_evaluation(folder: Path) -> None:
    """Earlier releases recorded the data's whole path."""
    if not _may_remove(path := folder / EVALUATION):
        return
    with contextlib.suppress(ValueError, KeyError):  # a damaged file is the report's to name
        content = json.loads(path.read_bytes())
        if (name := shown(content["data"])) != content["data"]:
            files.write_atomically(path, json.dumps(content | {"data": name}).encode())
