"""Finding the settings that a user gave, and that can have no effect on this run."""

from collections.abc import Collection, Iterable

from camels_train.config.settings import FLAGS, DataSettings, flag, shown

# Some settings, and the end of a sentence that says when they have no effect.
Reason = tuple[Collection[str], str]


def describe_unused(given: Iterable[str], reasons: Iterable[Reason]) -> list[str]:
    """A sentence for each reason that applies. No setting is named twice."""
    left, sentences = list(given), []
    for names, reason in reasons:
        if unused := [flag(name) if name in FLAGS else name for name in left if name in names]:
            verb = "are" if unused[1:] else "is"
            sentences.append(f"{', '.join(unused)} {verb} not used {reason}.")
            left = [name for name in left if name not in names]
    return sentences


def unread(read: Collection[str], source: str) -> Reason:
    """``read`` are the settings that the data's reader took."""
    return DataSettings.declared().keys() - {"data", "validation", *read}, f"for {shown(source)}"
