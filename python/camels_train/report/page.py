"""Assembles the figures into a page."""

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from camels_train.errors import UserError
from camels_train.experiments.runs.folder import RunFolder
from camels_train.experiments.stored import from_stored
from camels_train.learner.stored_history import read_manifest
from camels_train.metrics import shared_measure
from camels_train.report import evaluation, figures, history, measures
from camels_train.serving.evaluation import has_evaluation, kept
from camels_train.serving.opening import OpenRun, open_run
from camels_train.store.files import write_atomically
from camels_train.store.fit_folder import FitFolder
from camels_train.store.outputs import SOFTWARE, is_ours

_PER_RUN = {
    "accuracy": figures.accuracy,
    "losses": figures.losses,
    "distances": figures.distances,
    "tsne": figures.embedding_map,
    "overlaps": figures.overlaps,
}


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that still tell them apart."""
    shared = os.path.commonpath([path.parent for path in paths])
    # A file name that is not valid text would stop both the figures and the page.
    return [str(path.relative_to(shared)).encode(errors="replace").decode() for path in paths]


def _settings(runs: Sequence[measures.Run]) -> dict[str, list[Any]]:
    each = [from_stored(run.results["config"]) for run in runs]
    names = dict.fromkeys(name for settings in each for name in settings)
    return {name: [settings.get(name, "") for settings in each] for name in names}


def _refuse_others_files(page: Path, images: list[Path]) -> None:
    for path in (page, *images):
        if path.exists() and not is_ours(path):
            raise UserError(
                f"{path} was not written by camels, and the report would replace it. "
                "Move it away, or choose another --out."
            )


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("camels_train", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(**values)


def _png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={"Software": SOFTWARE})
    return png.getvalue()


def _inline(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _evaluation(run: OpenRun) -> dict[str, Any] | None:
    if (found := kept(run)) is None:
        return None
    findings = list(evaluation.findings(found))
    if (scored := len(found["scores"])) < len(run.ids):
        findings.append(f"Stages after {scored} came later. Run `camels evaluate` again for them.")
    stages, chart = evaluation.shown_stages(found), None
    if stages != found["stages"]:
        with matplotlib.rc_context(figures.STYLE):
            chart = _inline(_png(figures.stage_scores(found, evaluation.measure_of(found))))
    return {
        "title": evaluation.title(found),
        "findings": findings,
        "overview": evaluation.overview(found, stages),
        "by_class": evaluation.by_class(found, stages),
        "chart": chart,
    }


def _fit_page(paths: Sequence[Path]) -> str:
    runs = []
    for path, name in zip(paths, _names(paths), strict=True):
        manifest = read_manifest(FitFolder(path))
        settings = ([key, str(value)] for key, value in manifest["settings"].items())
        runs.append(
            {
                "name": name,
                "stages": history.entries(manifest),
                "settings": [["setting", "value"], *settings],
                "evaluation": _evaluation(open_run(path)),
            }
        )
    return _render("fit_page.html", runs=runs, history=history)


def _training_page(paths: Sequence[Path], out: Path) -> tuple[str, dict[Path, bytes]]:
    runs = list(map(measures.load_run, paths, _names(paths)))
    measure = shared_measure(run.results for run in runs)
    evaluations = {
        number: found
        for number, path in enumerate(paths)
        if (found := _evaluation(open_run(path)) if has_evaluation(path) else None)
        or RunFolder(path).later_stages()
    }
    images: dict[Path, bytes] = {}

    def save(name: str, figure: Figure) -> str:
        png = images[out / f"{name}.png"] = _png(figure)
        return _inline(png)

    with matplotlib.rc_context(figures.STYLE):
        shared = {"theorem": save("theorem", figures.theorem(runs))}
        if len(runs) > 1:
            shared["comparison"] = save("comparison", figures.comparison(runs))
        own = [
            {name: save(f"run{number}-{name}", draw(run)) for name, draw in _PER_RUN.items()}
            for number, run in enumerate(runs, start=1)
        ]
    html = _render(
        "page.html",
        evaluations=evaluations,
        runs=runs,
        measure=measure,
        shared=shared,
        own=own,
        settings=_settings(runs),
        quantities=[measures.theorem_quantities(run) for run in runs],
        energy=measures.SUBSPACE_ENERGY,
    )
    return html, images


def write_report(folders: Sequence[Path], out: Path) -> Path:
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    are_fitted = {FitFolder(path).holds_a_run() for path in paths}
    if len(are_fitted) > 1:
        raise UserError("Runs of `camels fit` and of `camels train` need a report each.")
    html, images = (_fit_page(paths), {}) if are_fitted.pop() else _training_page(paths, out)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Could not make {out} ({error.strerror}). Choose another --out."
        ) from error
    page = out / "report.html"
    _refuse_others_files(page, list(images))
    for path, content in (images | {page: html.encode(errors="replace")}).items():
        write_atomically(path, content)
    return page
