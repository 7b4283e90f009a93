"""Sizes beyond which users' data or flags are refused, before any work where that is possible."""

from camels_train.errors import UserError

CSV_BYTES = 2**31
ARRAY_BYTES = 2**35
IMAGES = 10_000_000
PIXELS = 80_000_000
CLASSES = 10_000
TASKS = 1_000
SEEDS = 1_000


def check(source: object, amount: int, limit: int, unit: str, advice: str = "") -> None:
    if amount > limit:
        raise UserError(
            f"{source} has {amount:,} {unit}, and the limit is {limit:,}. {advice}".strip()
        )


def check_flag(flag: str, value: int, limit: int) -> None:
    if value > limit:
        raise UserError(f"{flag} is {value:,}, and the limit is {limit:,}.")
