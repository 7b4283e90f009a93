"""A run's manifest, in today's format. Reading it needs no model, and no torch."""

from camels_train.store import files
from camels_train.store.fit_folder import FitFolder
from camels_train.store.manifest import Manifest


def read_manifest(folder: FitFolder) -> Manifest:
    manifest = folder.read()
    with files.reading(folder.manifest_file):
        return _from_version_1(manifest) if manifest["format_version"] == 1 else manifest


def _from_version_1(manifest: Manifest) -> Manifest:
    for record in manifest["stages"]:
        record["digests"] = [record.pop("digest")]
        record |= {"change": "learn", "step": record["stage"], "time": None, "removed": None}
        record |= {"known_rows": 0, "corrected_rows": 0}
    return manifest | {"undo": []}
