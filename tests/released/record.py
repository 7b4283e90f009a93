"""Records a release for the tests beside this file: python tests/released/record.py COMMIT.

The commit's own Python code runs, on the reference back end, so nothing needs building. It needs
the dependency group `integrations`.
"""

import contextlib
import importlib
import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# For each archive of a release, the module in tests/support that fills it.
ARCHIVES = {
    "16cd2cc": {"stored": "releases"},
    "6cff754": {
        "stored": "released_trains",
        "fitted": "released_fits",
        "states": "released_states",
    },
}


def write_by_line(path, mapping):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(path, module):
    """Packs what the module stores in the working folder, and what the release makes of that."""
    module.store()
    with tarfile.open(path, "w:xz") as packed:
        packed.add(".", filter=anonymous)
        Path("expected.json").write_text(json.dumps(module.carry_on()))
        packed.add("expected.json", filter=anonymous)


def record(commit, scratch):
    archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(scratch / "source", filter="data")
    sys.path[:0] = map(str, [scratch / "source", scratch / "source" / "python", HERE.parent])
    from support import released_interface as interface

    assert Path(interface.camels_train.__file__).is_relative_to(scratch)
    assert Path(interface.camels_ext.__file__).is_relative_to(scratch)
    out = HERE / commit
    out.mkdir(exist_ok=True)
    for name, module in ARCHIVES[commit].items():
        (scratch / name).mkdir()
        with contextlib.chdir(scratch / name):
            write_archive(out / f"{name}.tar.xz", importlib.import_module(f"support.{module}"))
    with contextlib.chdir(scratch / "stored"):
        write_by_line(out / "signatures.json", interface.signatures("staged"))
        write_by_line(out / "flags.json", interface.flags())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(folder))
