"""Records a release for the tests beside this file: python tests/released/record.py COMMIT.

The commit's own Python code runs, on the reference back end, so nothing needs building.
"""

import contextlib
import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def write_by_line(path, mapping):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def record(commit, scratch):
    archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(scratch / "source", filter="data")
    sys.path[:0] = map(str, [scratch / "source", scratch / "source" / "python", HERE.parent])
    from support import releases

    assert Path(releases.camels_train.__file__).is_relative_to(scratch)
    out, stored = HERE / commit, scratch / "stored"
    out.mkdir(exist_ok=True)
    stored.mkdir()
    with contextlib.chdir(stored), tarfile.open(out / "stored.tar.xz", "w:xz") as packed:
        releases.store()
        packed.add(".", filter=anonymous)
        write_by_line(out / "signatures.json", releases.signatures("staged"))
        write_by_line(out / "flags.json", releases.flags())
        Path("expected.json").write_text(json.dumps(releases.carry_on()))
        packed.add("expected.json", filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(folder))
