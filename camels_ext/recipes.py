"""The one table of the methods' weights, for `Rehearsal` and for the trainer."""

from dataclasses import dataclass
from typing import Literal

from camels_ext import _checks

__all__ = ["Recipe", "recipe"]


@dataclass(frozen=True)
class Recipe:
    """A method's defaults.

    Attributes:
        lambda_man: The manifold term's weight.
        lambda_orth: The orthogonality term's weight.
        lambda_anchor: The anchor term's weight.
        replay_batch: The samples to replay in each step.
        cover: Whether to store the samples that cover their class, and not random ones.
        margin: The strength of the old-class margin.
    """

    lambda_man: float
    lambda_orth: float
    lambda_anchor: float
    replay_batch: int
    cover: bool
    margin: float


# The trainer replays more, beside its batches of 128 and its latent width of 64. A manifold weight
# of 100 was chosen on Permuted MNIST, and is far too much where tasks bring new classes.
_RECIPES = {
    # lambda_man, lambda_orth, lambda_anchor, replay_batch, cover, margin
    "camels": {
        "loop": Recipe(2.0, 0.1, 0.0, 32, False, 0.0),
        "own-data": Recipe(2.0, 0.1, 0.0, 48, False, 0.0),
        "benchmark": Recipe(100.0, 0.1, 0.0, 48, False, 0.0),
    },
    "camels-plus": {
        "loop": Recipe(0.0, 0.0, 4.0, 32, True, 0.55),
        "own-data": Recipe(0.0, 0.0, 4.0, 48, True, 0.55),
        "benchmark": Recipe(0.0, 0.0, 4.0, 48, True, 0.55),
    },
}


def recipe(method: str, use: Literal["loop", "own-data", "benchmark"] = "loop") -> Recipe:
    """The defaults of ``"camels"`` or ``"camels-plus"``.

    Args:
        method: The method's name.
        use: ``"loop"`` is for `Rehearsal`. The trainer takes ``"own-data"`` where a user's data
            gives the tasks or is split by class, and otherwise ``"benchmark"``.

    Example:
        >>> recipe("camels").lambda_man, recipe("camels", "benchmark").lambda_man
        (2.0, 100.0)
    """
    uses = _RECIPES[_checks.check_choice("method", method, tuple(_RECIPES))]
    return uses[_checks.check_choice("use", use, tuple(uses))]
