"""Finding the settings of `camels train` that can have no effect on this run."""

from collections.abc import Iterator

from camels_train.config.settings import CONVOLUTIONAL, FROM_PYTHON, METHOD_GROUPS, shown
from camels_train.config.unused import Reason
from camels_train.experiments.resolution import Config


def reasons(config: Config) -> list[Reason]:
    return [*_by_the_method(config), *_by_the_scenario(config), *_by_the_model(config.model.model)]


def _by_the_method(config: Config) -> Iterator[Reason]:
    settings, name = config.settings, config.training.method
    possible = {key for group in METHOD_GROUPS for key in group.declared()}
    used = config.options.declared().keys() - set(config.method.ignores)
    yield possible - used, f"by the method {shown(name)}"
    if config.data.target == "regression":
        yield ["old_class_margin"], "with --target regression"
    if settings["buffer"] == 0:
        yield possible - {"buffer"}, "with --buffer 0"
        if "buffer" in used and not name.startswith(FROM_PYTHON):
            # Our methods' options all concern replay, but for those of cls-er's predictor.
            yield used - {"buffer", "decay", "stable_rate"}, "with --buffer 0"
    if not any(settings[f"lambda_{term}"] for term in ("man", "orth", "anchor")):
        yield ["backend"], "while every term's weight is 0"
    if settings["lambda_man"] == 0:
        yield ["reduction"], "while the manifold term's weight is 0"


def _by_the_scenario(config: Config) -> Iterator[Reason]:
    scenario, protocol = config.scenario.scenario, config.scenario.protocol
    if scenario != "rotated":
        yield ["rotation_step"], f"with --scenario {scenario}"
    if scenario in ("permuted", "rotated") or (scenario == "given" and protocol == "domain"):
        yield ["protocol"], f"with --scenario {scenario}"
    if not config.training.stream:
        yield ["staging"], "without --stream"


def _by_the_model(model: str) -> Iterator[Reason]:
    if model.startswith(FROM_PYTHON):
        yield ["width", "hidden_dim", "latent_dim"], "by your own model"
    yield ["hidden_dim" if model in CONVOLUTIONAL else "width"], f"by --model {model}"
