"""Where a trainer keeps the rehearsal's states, which hold raw samples and must not be published.

A checkpoint's own folder is no place for them: the hub and the experiment trackers upload it whole.
"""

import uuid
import warnings
from pathlib import Path
from typing import Any

import torch

# Trainer uploads nothing that begins with an underscore, and the hub's clients nothing that lies
# under .cache/huggingface. The folder also gets a .gitignore.
_PRIVATE = Path("_rehearsal", ".cache", "huggingface")
_LOOSE = "rehearsal.pt"  # inside a checkpoint of version 0.2.0


def _made_in(output_dir: Path) -> Path:
    (output_dir / _PRIVATE).mkdir(parents=True, exist_ok=True)
    (output_dir / _PRIVATE / ".gitignore").write_text("*\n")
    return output_dir / _PRIVATE


def state_of(checkpoint: Path) -> Path:
    checkpoint = checkpoint.resolve()
    return checkpoint.parent / _PRIVATE / f"{checkpoint.name}.pt"


def find_state(checkpoint: Path) -> Path | None:
    return next((f for f in (state_of(checkpoint), checkpoint / _LOOSE) if f.is_file()), None)


def save_state(state: dict[str, Any], checkpoint: Path) -> None:
    _made_in(checkpoint.resolve().parent)
    torch.save(state, state_of(checkpoint))


def prune(output_dir: Path) -> None:
    """Removes the states of the checkpoints that the trainer has removed."""
    for file in (output_dir / _PRIVATE).glob("checkpoint-*.pt"):
        if not (output_dir / file.stem).exists():
            file.unlink()


def take_in_loose_states(output_dir: Path) -> None:
    """Moves each ``rehearsal.pt`` out of the way of an upload."""
    for file in list(output_dir.rglob(_LOOSE)):
        is_of_a_checkpoint = file.parent.match("checkpoint-*") and file.parents[1] == output_dir
        target = _made_in(output_dir) / f"{file.parent.name}.pt"
        if target.exists() or not is_of_a_checkpoint:
            target = target.with_name(f"rehearsal-{uuid.uuid4().hex[:8]}.pt")
        file.rename(target)
        warnings.warn(f"{file} holds samples, so it was moved to {target}", stacklevel=3)
