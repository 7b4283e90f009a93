"""Builds against this interpreter's torch, then tests and times the kernels on a GPU.

It fetches nothing, writes only into the output folder, and ends within its time limit.
"""

import argparse
import contextlib
import importlib.util
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
# An interrupted stage gets this long to report what it has, before it is killed.
GRACE_SECONDS = 8
# Held back from the overall limit for that grace, for cleaning up, and for this script's start.
RESERVE_SECONDS = GRACE_SECONDS + 7
_SHOWN_LINES = 15

_CHECK_FOR_A_GPU = """import torch
assert torch.cuda.is_available(), f"torch {torch.__version__} sees no GPU; try DEVICE=cpu"
print(torch.cuda.get_device_name(), "with torch", torch.__version__)"""
_VALUE_TESTS = [f"tests/ext/test_{name}.py" for name in ("values", "tokens", "products")]
_SANITIZED_TESTS = "(any_size and float32) or strides or half_precision or integer"


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    command: Sequence[str | Path]
    needs: Sequence[str] = ()  # what is missing, if the stage has to be skipped
    is_essential: bool = False  # whether later stages are pointless without it


def _missing(*modules: str) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


def stages(device: str, out: Path, scratch: Path) -> Iterator[Stage]:
    """The most telling come first, since the later ones are those that time may cut."""

    def pytest(name: str, *arguments: str) -> list[str]:
        return [
            *(sys.executable, "-m", "pytest", "-q", "--tb=short", f"--device={device}"),
            *("-p", "no:cacheprovider", "-p", "missing_packages"),
            *(f"--junitxml={out / name}.xml", *arguments),
        ]

    def tests(name: str, seconds: float, *selection: str) -> Stage:
        return Stage(name, seconds, pytest(name, "-m", "on_device and not cuda_host", *selection))

    def benchmarks(name: str, file: str, few: str) -> Stage:
        timings = f"--benchmark-json={out / name}.json", f"--benchmark-storage={scratch}"
        cases = () if device == "cuda" else ("-k", few)  # all would take the CPU minutes
        command = pytest(name, f"benchmarks/{file}", "--benchmark-quiet", *timings, *cases)
        return Stage(name, 240, command, needs=_missing("pytest_benchmark"))

    def sanitizer(tool: str) -> Stage:
        command = [
            *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", f"--tool={tool}"),
            *("--kernel-name", "kns=camels", "--error-exitcode=1"),
            *pytest(tool, *_VALUE_TESTS, "-m", "native", "-k", _SANITIZED_TESTS),
        ]
        program = [] if shutil.which("compute-sanitizer") else ["compute-sanitizer"]
        return Stage(tool, 90, command, needs=program if device == "cuda" else ["CUDA"])

    if device == "cuda":
        yield Stage("gpu", 60, [sys.executable, "-c", _CHECK_FOR_A_GPU], is_essential=True)
    site = scratch / "site"
    site.mkdir()
    build = "egg_info", "--egg-base", site, "build", "--build-base", scratch, "--build-lib", site
    yield Stage("build", 300, [sys.executable, "setup.py", *build], is_essential=True)
    yield tests("values", 120, *_VALUE_TESTS)
    yield tests("kernels", 90, "tests/gpu/test_kernels.py")
    yield tests("training", 90, "tests/gpu", "--ignore=tests/gpu/test_kernels.py")
    yield benchmarks("benchmarks", "test_losses.py", "step or million")
    yield benchmarks("token-benchmarks", "test_tokens.py", "teacher-bf16")
    rest = "tests/ext", *(f"--ignore={file}" for file in _VALUE_TESTS)
    yield tests("contract", 150, *rest, "-k", "not inductor")
    yield from map(sanitizer, ["memcheck", "racecheck", "synccheck"])
    yield tests("inductor", 150, *rest, "-k", "inductor")  # its first compilation is slow
    # The package itself cannot be imported here, since only the stages see the build.
    entry_point = runpy.run_path(str(ROOT / "python/camels_train/__main__.py"))
    yield Stage(
        "doctor",
        30,
        [sys.executable, "-m", "camels_train", "doctor"],
        needs=_missing(*entry_point["EXTRA_MODULES"]),
    )


def environment(device: str, scratch: Path) -> dict[str, str]:
    """Imports the fresh build instead of the sources, and keeps every cache in ``scratch``."""
    imports = scratch / "site", ROOT / "tests", os.environ.get("PYTHONPATH")
    caches = (
        *("TMPDIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR"),
        *("TORCHINDUCTOR_CACHE_DIR", "HYPOTHESIS_STORAGE_DIRECTORY", "PYTHONPYCACHEPREFIX"),
    )
    return {
        **os.environ,
        **dict.fromkeys(caches, str(scratch)),
        **dict.fromkeys(("PYTHONSAFEPATH", "PYTHONUNBUFFERED"), "1"),
        "PYTHONDONTWRITEBYTECODE": "",  # or every stage would compile torch's modules again
        "PYTHONPATH": os.pathsep.join(str(path) for path in imports if path),
        # ninja may be beside an interpreter whose environment has not been activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]),
        "CAMELS_BUILD_CPU": "1",
        "CAMELS_BUILD_CUDA": str(int(device == "cuda")),
    }


def execute(stage: Stage, seconds: float, log: Path, variables: dict[str, str]) -> int | None:
    """The exit status, or None if time ran out. No process of the stage's group outlives it."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for stop in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop)
                process.wait(GRACE_SECONDS if stop == signal.SIGINT else 1)


def _tests_in(report: Path) -> list[str]:
    """How many tests passed, then each one that failed or was skipped, and why."""
    try:
        cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    except (OSError, ElementTree.ParseError):  # not pytest, or killed before it could report
        return []
    notes: Counter[str] = Counter()
    for case in cases:
        name = case.attrib["name"].partition("[")[0]
        if case.find("failure") is not None or case.find("error") is not None:
            notes[f"failed: {name}"] += 1
        elif (skip := case.find("skipped")) is not None:
            reason = (skip.text or skip.attrib["message"]).rpartition(": ")[2].rstrip("')")
            notes[f"skipped: {name}: {reason}"] += 1
    lines = [note if count == 1 else f"{note} ({count} cases)" for note, count in notes.items()]
    return [f"{len(cases) - notes.total()} passed", *lines]


def run(plan: Sequence[Stage], out: Path, seconds: float, variables: dict[str, str]) -> bool:
    """Whether every stage that can run here passed. summary.txt is rewritten after each one."""
    started, lines = time.monotonic(), list[str]()
    all_passed, blocker = True, None
    for stage in plan:
        log, report = out / f"{stage.name}.log", out / f"{stage.name}.xml"
        for earlier in (log, report, out / f"{stage.name}.json"):
            earlier.unlink(missing_ok=True)
        begun = time.monotonic()
        limit = min(stage.seconds, started + seconds - RESERVE_SECONDS - begun)
        if stage.needs:
            verdict = f"skipped: needs {', '.join(stage.needs)}"
        elif blocker or limit <= 0:
            verdict, all_passed = f"NOT RUN: {blocker or 'no time was left'}", False
        else:
            print(f"== {stage.name} (at {begun - started:.0f} s)", flush=True)
            status = execute(stage, limit, log, variables)
            cut = f"CUT by {'its own' if limit == stage.seconds else 'the overall'} time limit"
            outcome = cut if status is None else "FAILED" if status else "passed"
            verdict = f"{outcome} after {time.monotonic() - begun:.0f} s"
            if status != 0:
                print(*log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:], sep="\n")
                all_passed = False
                blocker = f"{stage.name} did not pass" if stage.is_essential else None
        lines += [f"{stage.name}: {verdict}", *(f"    {line}" for line in _tests_in(report))]
        (out / "summary.txt").write_text("\n".join(lines) + "\n")
    print(f"\n== summary ({time.monotonic() - started:.0f} s; logs in {out})", *lines, sep="\n")
    return all_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, required=True, help="the folder for all results")
    parser.add_argument("--seconds", type=float, default=600, help="the overall time limit")
    options = parser.parse_args()
    if missing := _missing("torch", "setuptools", "pytest"):
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install that, or set PYTHON.")
    # Stages inherit an ignored SIGINT, as in a shell's background job, and could not be cut gently.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    out = options.out.expanduser().resolve()
    if " " in str(out):
        sys.exit(
            f"torch.compile cannot keep its files in {out}. Choose an OUT with no space in it."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix="scratch-", dir=out))
    except OSError as error:
        sys.exit(f"Could not use {out} ({error.strerror}). Choose another OUT.")
    try:
        plan = list(stages(options.device, out, scratch))
        sys.exit(0 if run(plan, out, options.seconds, environment(options.device, scratch)) else 1)
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. The stages so far are in {out}.")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
