"""Settings as results and checkpoints hold them: the flags, and a method's own under "options"."""

from collections.abc import Collection
from typing import Any

from camels_train.config.settings import FLAGS, Settings, flag, shown
from camels_train.errors import UserError

# These may change when a run is resumed, as they leave the experiment the same.
CIRCUMSTANCES = {"data_dir", "device", "image_cache", "encoding"}


def to_stored(settings: Settings) -> dict[str, Any]:
    options = {name: value for name, value in settings.items() if name not in FLAGS}
    return {name: settings[name] for name in FLAGS} | {"options": options}


def from_stored(stored: dict[str, Any]) -> Settings:
    return {name: stored[name] for name in FLAGS} | dict(stored["options"])


def check_same(
    given: Settings, before: Settings, place: object, free: Collection[str] = CIRCUMSTANCES
) -> None:
    differences = [
        f"{flag(name) if name in FLAGS else name} was {shown(before.get(name))} and is now "
        + shown(value)
        for name, value in given.items()
        if value != before.get(name) and name not in free
    ]
    if differences:
        raise UserError(
            f"{place} holds a run with other settings: {'; '.join(differences)}. "
            "Restore them, or start a new run."
        )
