"""What `camels train`, `camels fit` and `camels learn` do around their call."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from camels_train.cli import display, terminal


@contextlib.contextmanager
def showing_progress(is_leader: bool, to_continue: str | None) -> Iterator[dict[str, Any]]:
    """Gives the callbacks for the call."""
    import torch

    # The call sets this for its own thread alone. Here torch's other threads may inherit it.
    torch.set_flush_denormal(True)
    if not is_leader:
        with warnings.catch_warnings(action="ignore"):  # the leader gives the same ones
            yield {}
        return
    try:
        with display.progress() as callbacks:
            yield callbacks
    except KeyboardInterrupt:
        advice = f"To continue, add: {to_continue}" if to_continue else "Give the command again."
        terminal.tell(f"Interrupted. {advice}")
        raise SystemExit(130) from None
