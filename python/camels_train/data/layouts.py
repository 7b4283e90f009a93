"""How a published data set is laid out: which of its files or objects make up each split.

A folder of images for each class is left to `images`. All other layouts are read as tables.
"""

import contextlib
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from camels_train.data import folders, formats
from camels_train.data.labels import NoLabels
from camels_train.errors import UserError
from camels_train.messages import listed

FOLDER_NAMES = "folder"  # as --label-column, it passes over a metadata file
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Files:
    """One split's. With ``"metadata"``, its rows are those whose images lie in ``folder``."""

    kind: Literal["shards", "texts", "metadata"]
    folder: Path
    paths: list[Path]
    split: str = ""  # the name that its files share, if the folder has others too

    def __str__(self) -> str:
        return str(self.folder / self.split)


@dataclass(frozen=True)
class NamedSplit:
    """One of an object's splits, with what a message calls it."""

    name: str
    table: Any


class Splits(NamedTuple):
    name: str
    tables: dict[str, Any]  # under train, test and val. Data without splits is all train.
    unused: list[str]

    @property
    def notes(self) -> list[str]:
        return [f"Not used: {listed(self.unused)}"] if self.unused else []

    @property
    def for_scoring(self) -> list[Any]:
        """The first that has labels is used."""
        return [self.tables[name] for name in ("test", "val") if name in self.tables]

    def preferring(self, split: str) -> Any:
        return next(self.tables[n] for n in (split, "test", "val", "train") if n in self.tables)

    def for_training(self) -> Any:
        if "train" not in self.tables and (len(self.tables) > 1 or self.unused):
            raise UserError(
                f"{self.name} has no train split. Give the split that is to be learned."
            )
        return self.preferring("train")


def for_scoring(splits: list[Any], read: Callable[[Any], _Found]) -> _Found:
    """The first that has labels."""
    for split in splits[:-1]:
        with contextlib.suppress(NoLabels):
            return read(split)
    return read(splits[-1])


def if_labelled(splits: list[Any], read: Callable[[Any], _Found]) -> _Found | None:
    """Likewise, for a stage that can do without."""
    try:
        return for_scoring(splits, read) if splits else None
    except NoLabels as error:
        warnings.warn(
            f"{error} Without labels it is not scored. --test-data names other data to score on.",
            stacklevel=1,
        )
        return None


def _by_name(name: object, tables: Mapping[str, Any]) -> Splits:
    """Of validation_matched and validation_mismatched, the shorter name is taken."""
    if len(tables) == 1:
        ((key, table),) = tables.items()
        return Splits(str(name), {folders.split_in(key) or "train": table}, [])
    chosen: dict[str, str] = {}
    for key in sorted(tables, key=len):
        if split := folders.split_in(key, tables):
            if split == "train" and split in chosen:
                raise UserError(
                    f"{name} has {chosen[split]} and {key}. Give the one that is to be learned, as "
                    "its file or its folder."
                )
            chosen.setdefault(split, key)
    if not chosen:
        raise UserError(f"{name} has {listed(tables)}, and none is named train. Give one of them.")
    unused = [key for key in tables if key not in chosen.values()]
    return Splits(str(name), {split: tables[key] for split, key in chosen.items()}, unused)


def of_object(data: Any) -> Splits:
    """Of a data frame, or an object of `datasets`."""
    if formats.has_splits(data):
        return _by_name(
            "data", {str(n): NamedSplit(f"data[{n!r}]", own) for n, own in data.items()}
        )
    return Splits("data", {"train": data}, [])


def _saved(folder: Path) -> Files | None:
    """As `save_to_disk` leaves it. Other Arrow files there are the caches of `map`."""
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return None
    try:
        files = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return Files("shards", folder, [folder / Path(each["filename"]).name for each in files])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / 'state.json'} is damaged ({error}).") from error


def _name_of_its_split(path: Path) -> str:
    """data/train*.parquet for data/train-00001-of-00004.parquet, and train for train/0.parquet."""
    for each in (path, *path.parents):
        if folders.split_in(each.name):
            name = re.sub(r"[-_.]?(\d+-of-\d+(-[0-9a-f]+)?|\d+(?=\.))", "*", each.name)
            return str(each.with_name(name))
    return ""


def _shards(folder: Path, paths: list[Path]) -> Splits:
    groups = defaultdict(list)
    for path in paths:
        inner = path.relative_to(folder)
        groups[_name_of_its_split(inner) or str(inner)].append(path)
    if any(map(folders.split_in, groups)):
        return _by_name(folder, {n: Files("shards", folder, own, n) for n, own in groups.items()})
    # Folders such as year=2024 are a column. Any others are data sets of their own.
    places = sorted({re.sub(r"[^/\\]*=[^/\\]*", "", str(path.parent)) for path in paths})
    if places[1:]:
        raise UserError(f"{folder} holds several data sets. Give one, such as {places[0]}.")
    return Splits(str(folder), {"train": Files("shards", folder, paths)}, [])


def _metadata(folder: Path) -> Path | None:
    for path in (folder / f"metadata.{suffix}" for suffix in ("csv", "jsonl", "parquet")):
        if path.is_file():
            with path.open("rb") as file:  # without the zeros of UTF-16
                start = file.read(2**16).replace(b"\0", b"").lower()
            if path.suffix == ".parquet" or re.search(b"file[_ ]name", start):
                return path
    return None


def _of_each_folder(folder: Path, inner: list[Path], with_metadata: bool) -> Splits | None:
    """The layouts that a file of a fixed name announces."""
    if saved := _saved(folder):
        return Splits(str(folder), {"train": saved}, [])
    if found := {each.name: saved for each in inner if (saved := _saved(each))}:
        return _by_name(folder, found)
    if not with_metadata:
        return None
    splits, shared = [each for each in inner if folders.split_in(each.name)], _metadata(folder)
    if shared and not (splits and folders.are_splits([each.name for each in inner])):
        return Splits(str(folder), {"train": Files("metadata", folder, [shared])}, [])
    files = {each: path for each in splits if (path := _metadata(each) or shared)}
    found = {each.name: Files("metadata", each, [path]) for each, path in files.items()}
    if not found:
        return None
    chosen = _by_name(folder, found)
    return chosen._replace(unused=chosen.unused + [n.name for n in inner if n.name not in found])


def _texts(folder: Path, paths: list[Path]) -> Splits:
    splits = folders.splits(folder) or {"train": folder}
    tables = {
        name: Files("texts", each, [path for path in paths if path.is_relative_to(each)])
        for name, each in splits.items()
    }
    return Splits(str(folder), tables, list(map(str, folders.unused(folder, [*splits.values()]))))


def _has_class_folders(folder: Path, samples: list[Path]) -> bool:
    inner = {path.parts[len(folder.parts)] for path in samples if path.parent != folder}
    train = folders.splits(folder).get("train")
    return (len(inner) > 1 and not folders.are_splits(inner)) or bool(train and train.name in inner)


def _is_a_text(path: Path) -> bool:
    """Messages of a newsgroup have no suffix."""
    return path.suffix.lower() == ".txt" or not (path.suffix or folders.holds_an_image(path))


def _tables(folder: Path, paths: list[Path]) -> Splits | None:
    """Those that are named by their splits, as are data/train.jsonl and cooking.train."""
    groups = defaultdict(list)
    for path in paths:
        is_table = formats.suffix_of(path) in formats.TABLES or folders.split_in(path.suffix)
        if is_table and (name := _name_of_its_split(path.relative_to(folder))):
            groups[name].append(path)
    if not any(folders.split_in(name, groups) == "train" for name in groups):
        return None
    for name, own in groups.items():
        if own[1:]:
            raise UserError(
                f"{folder / name} is {len(own):,} files, and only Parquet and Arrow shards are "
                "read as one. Learn them one by one, or give the object of datasets.load_dataset."
            )
    return _by_name(folder, {name: own[0] for name, own in groups.items()})


def of_folder(folder: Path, label_column: str) -> Splits | None:
    """None for a folder of images."""
    inner = folders.subfolders(folder)
    if found := _of_each_folder(folder, inner, label_column != FOLDER_NAMES):
        return found
    paths = folders.visible_files(folder)
    images = [path for path in paths if path.suffix.lower() in formats.IMAGES]
    # A stray file of the other kind is a logo or a list. Boxes come as a text for each image.
    texts = [] if 3 * len(images) >= len(paths) else list(filter(_is_a_text, paths))
    samples = texts if 2 * len(texts) >= len(paths) > 0 else images
    beside = [p for p in paths if p.parent == folder and p.suffix.lower() in formats.OF_LABELS]
    if images and beside and any(each.name.lower() in ("images", "imgs") for each in inner):
        return _by_name(folder, {path.name: path for path in beside})
    if not _has_class_folders(folder, samples):
        shards = [path for path in paths if path.suffix.lower() in formats.SHARDS]
        if shards and (len(images) <= len(shards) + 2 or folders.split_in(shards[0].name)):
            return _shards(folder, shards)
        samples_inside = {path for path in samples if path.parent != folder}
        if found := _tables(folder, [path for path in paths if path not in samples_inside]):
            return found
    return None if samples is images else _texts(folder, texts)
