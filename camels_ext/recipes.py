"""The one table of the methods' weights, for `Rehearsal` and for the trainer."""

from dataclasses import dataclass, replace
from typing import Literal

from camels_ext import _checks

__all__ = ["Recipe", "recipe"]


@dataclass(frozen=True)
class Recipe:
    """A method's defaults. The weights hold where no share, or no task loss, sets them.

    Attributes:
        lambda_man: The manifold term's weight.
        lambda_orth: The orthogonality term's weight.
        lambda_anchor: The anchor term's weight.
        lambda_logits: The weight of matching stored logits.
        anchor_share: The anchor term's size, as a share of the task loss.
        logit_share: Likewise for matching stored logits. `Rehearsal` uses it only where the
            targets are not classes.
        replay_batch: The samples to replay in each step.
        second_draw: Whether a batch of its own is replayed for the logits.
        cover: Whether to store the samples that cover their class, and not random ones.
        margin: The strength of the old-class margin.
        skip_unseen: Whether the margin also leaves classes that have not come yet out of the loss.
    """

    lambda_man: float = 0.0
    lambda_orth: float = 0.0
    lambda_anchor: float = 0.0
    lambda_logits: float = 0.0
    anchor_share: float = 0.0
    logit_share: float = 0.0
    replay_batch: int = 32
    second_draw: bool = False
    cover: bool = False
    margin: float = 0.0
    skip_unseen: bool = False


_RECIPES = {
    "camels": Recipe(lambda_man=2.0, lambda_orth=0.1),
    "camels-plus": Recipe(
        lambda_anchor=4.0,
        lambda_logits=0.1,
        anchor_share=0.1,
        logit_share=0.2,
        cover=True,
        margin=0.55,
        skip_unseen=True,
    ),
    "er": Recipe(),
    "derpp": Recipe(lambda_logits=0.1, second_draw=True),
}


def recipe(method: str, use: Literal["loop", "own-data", "benchmark"] = "loop") -> Recipe:
    """The defaults of ``"camels"``, ``"camels-plus"``, ``"er"`` or ``"derpp"``.

    Args:
        method: The method's name.
        use: ``"loop"`` is for `Rehearsal`. The trainer takes ``"own-data"`` where a user's data
            gives the tasks or is split by class, and otherwise ``"benchmark"``.

    Example:
        >>> recipe("camels").lambda_man, recipe("camels", "benchmark").lambda_man
        (2.0, 100.0)
    """
    found = _RECIPES[_checks.check_choice("method", method, tuple(_RECIPES))]
    if _checks.check_choice("use", use, ("loop", "own-data", "benchmark")) == "loop":
        return found
    # The trainer replays more, beside its batches of 128 and its latent width of 64.
    found = replace(found, replay_batch=48, skip_unseen=False)
    # Chosen on Permuted MNIST, and far too much where tasks bring new classes.
    return replace(found, lambda_man=100.0) if (method, use) == ("camels", "benchmark") else found
