"""Finding the images or the texts in a folder, with their classes and their splits."""

import functools
import operator
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from camels_train.data import formats, labels, limits
from camels_train.errors import UserError
from camels_train.messages import listed

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}
_SPLIT = re.compile(r"(.*[ _-]|)(train|test|val)(?:ing|id|idation)?(?:[ _-]?(?:set|data|images))?")
# Names of folders that say nothing of a class.
NO_CLASSES = {"images", "imgs", "img", "data", "unlabeled", "unlabelled", "unknown", "test", "val"}
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation"], "val"),
}


@dataclass(frozen=True)
class Listing:
    folder: Path
    paths: list[Path]
    labels: labels.Labels
    skipped: list[Path]
    problems: list[str]


def _split_words(name: str) -> Counter[str]:
    words = (re.sub("(set|data|images)$", "", word) for word in re.findall("[a-z]+", name.lower()))
    return Counter(word for word in words if word in _SPLIT_WORDS)


def split_in(name: str, among: Collection[str] = ()) -> str | None:
    """train, test or val, if a word of the name stands for it.

    What it shares with all the names ``among`` which it stands is the data set's own name, as is
    the eval in tweet_eval-train.
    """
    words = _split_words(name)
    shared = functools.reduce(operator.and_, map(_split_words, among), words)
    return next((_SPLIT_WORDS[word] for word in reversed(words - shared or words)), None)


def are_splits(names: Collection[str]) -> bool:
    """Whether they are splits, and not classes such as train and truck."""
    found = set(map(split_in, names))
    if names and all(name.lower() in _SPLIT_WORDS for name in names):
        return True
    if None in found:
        found = {_SPLIT_WORDS.get(name.lower()) for name in names}
    return "train" in found and bool(found & {"test", "val"})


def refuse_splits_as_classes(folder: Path, names: Collection[str], known: Collection[str]) -> None:
    if are_splits([name for name in names if name not in known]):
        remedy = "learn them under other names, and `camels rename` those"
        raise UserError(
            f"{folder} has {listed(f'{name}/' for name in names if split_in(name))} with no folder "
            "for each class inside, so a split's name would be learned as a class. Sort the files "
            "into a folder for each class, or list their labels in a metadata.csv. If those are "
            f"the classes, {remedy if known else 'give --target classes'}."
        )


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _raise(error: OSError) -> None:
    raise error


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.glob("*/")) if _is_visible(entry.name)]


def holds_an_image(path: Path) -> bool:
    from camels_train import pixels

    return path.is_file() and os.access(path, os.R_OK) and pixels.is_image(path)


def _walk(folder: Path) -> Iterator[list[Path]]:
    """The files of each visible folder."""
    for root, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(root)
        above = {parent.resolve() for parent in (here, *here.parents)}
        folders[:] = sorted(
            name for name in filter(_is_visible, folders) if (here / name).resolve() not in above
        )
        yield [here / name for name in sorted(names)]


def visible_files(folder: Path) -> list[Path]:
    return [path for paths in _walk(folder) for path in paths if _is_visible(path.name)]


def image_files(folder: Path, skipped: list[Path]) -> list[Path]:
    """Also those that cannot be read, so that reading names them."""
    found: list[Path] = []
    for paths in _walk(folder):
        for path in paths:
            if _is_visible(path.name):
                is_image = path.suffix.lower() in formats.IMAGES or holds_an_image(path)
                (found if is_image else skipped).append(path)
            elif holds_an_image(path):
                skipped.append(path)
        limits.check(folder, len(found), limits.IMAGES, "images")
    return found


def list_classes(folder: Path, for_training: bool) -> Listing:
    skipped: list[Path] = []
    found, depth = image_files(folder, skipped), len(folder.parts)
    paths = [path for path in found if len(path.parts) > depth + 1]
    names = labels.of_names([path.parts[depth] for path in paths], lambda row: str(paths[row]))
    if not paths:
        held = "".join(f" It holds {path}." for path in [*found, *skipped][:1])
        raise labels.NoLabels(
            f"{folder} must hold a folder of images for each class, and has none.{held} Other "
            "layouts need texts for each class, Parquet shards, or a table with train in its name. "
            "Any other table can be given by itself."
        )
    problems = []
    for path in (path for path in found if len(path.parts) == depth + 1):
        if path.suffix.lower() in formats.READABLE_IMAGES:
            problems.append(f"{path} has no class: move it into a folder named after its class.")
        else:  # such as the folder's icon
            skipped.append(path)
    problems += [
        f"{entry} holds no images. Add some, or remove the folder."
        for entry in subfolders(folder)
        if for_training and labels.tidy(entry.name) not in names.names
    ]
    return Listing(folder, paths, names, skipped, problems)


def splits(folder: Path) -> dict[str, Path]:
    """Those of train, test and val that hold classes. A train/ of images alone is a class."""
    found: dict[str, Path] = {}
    entries = [(entry, _SPLIT.fullmatch(entry.name.lower())) for entry in subfolders(folder)]
    named = [(entry, name) for entry, name in entries if name and subfolders(entry)]
    # Splits share a prefix, as in seg_train and seg_test. An old_test beside train is none.
    prefix = min((name[1] for _, name in named if name[2] == "train"), key=len, default="")
    for entry, name in sorted(named, key=lambda pair: len(pair[0].name)):
        if name[1] == prefix:
            found.setdefault(name[2], entry)
    return found


def for_scoring(folder: Path) -> list[Path]:
    """The test and the validation split, whether or not they hold classes."""
    found = splits(folder)
    if "train" in found:
        for entry in subfolders(folder):
            found.setdefault(_SPLIT_WORDS.get(entry.name.lower(), ""), entry)
    return [found[name] for name in ("test", "val") if name in found]


def only_class(listing: Listing) -> Path | None:
    """As an archive leaves it, with the classes inside."""
    inner = subfolders(listing.folder)
    return inner[0] if len(inner) == 1 and len(subfolders(inner[0])) > 1 else None


def unused(folder: Path, used: list[Path]) -> list[Path]:
    return [] if folder in used else [entry for entry in subfolders(folder) if entry not in used]
