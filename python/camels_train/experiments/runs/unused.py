"""Finding the settings of `camels train` that can have no effect on this run."""

from collections.abc import Iterable, Iterator

from camels_train.config.settings import (
    CONVOLUTIONAL,
    FROM_PYTHON,
    METHOD_GROUPS,
    Settings,
    shown,
)
from camels_train.config.unused import Reason, describe_unused
from camels_train.experiments.resolution import Declaration

_Reasons = Iterator[Reason]


def _by_the_method(settings: Settings, method: Declaration) -> _Reasons:
    possible = {name for group in METHOD_GROUPS for name in group.declared()}
    used = method.options.declared().keys() - set(method.ignores)
    yield possible - used, f"by the method {shown(method.name)}"
    if settings["target"] == "regression":
        yield ["old_class_margin"], "with --target regression"
    if settings["buffer"] == 0:
        yield possible - {"buffer"}, "with --buffer 0"
        if "buffer" in used and not method.name.startswith(FROM_PYTHON):
            # Our methods' options all concern replay, but for those of cls-er's predictor.
            yield used - {"buffer", "decay", "stable_rate"}, "with --buffer 0"
    if not any(settings[f"lambda_{term}"] for term in ("man", "orth", "anchor")):
        yield ["backend"], "while every term's weight is 0"
    if settings["lambda_man"] == 0:
        yield ["reduction"], "while the manifold term's weight is 0"


def _by_the_scenario(settings: Settings) -> _Reasons:
    scenario = settings["scenario"]
    reason = f"with --scenario {scenario}"
    if scenario != "rotated":
        yield ["rotation_step"], reason
    if scenario in ("permuted", "rotated") or (scenario, settings["protocol"]) == (
        "given",
        "domain",
    ):
        yield ["protocol"], reason
    if not settings["stream"]:
        yield ["staging"], "without --stream"


def _by_the_model(model: str) -> _Reasons:
    if model.startswith(FROM_PYTHON):
        yield ["width", "hidden_dim", "latent_dim"], "by your own model"
    yield ["hidden_dim" if model in CONVOLUTIONAL else "width"], f"by --model {model}"


def unused_in_training(given: Iterable[str], settings: Settings, method: Declaration) -> list[str]:
    reasons = [
        *_by_the_method(settings, method),
        *_by_the_scenario(settings),
        *_by_the_model(settings["model"]),
    ]
    return describe_unused(given, reasons)
