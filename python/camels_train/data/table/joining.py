"""One format for the tables of several runs of `camels fit`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from camels_train.data.inputs import InputFormat
from camels_train.data.table import raw
from camels_train.data.table.features import Kind
from camels_train.messages import listed


def difference(first: InputFormat, second: InputFormat) -> str | None:
    """Why two cannot be joined. A column that one has left out counts as empty there."""
    if first.media != second.media or bool(first.plain.columns) != bool(second.plain.columns):
        own_names, other_names = (listed(each.columns or ()) for each in (first, second))
        return f"one takes {own_names}, and the other {other_names}"
    for own, other in [(first, second), (second, first)]:
        had = {*(other.columns or ()), *(other.layout or {}).get("header", ())}
        kinds = (own.kinds or {}).items()
        if lacking := [name for name, kind in kinds if name not in had and not kind.get("is_late")]:
            return f"only one has the columns {listed(lacking)}"
    for name, kind in (first.kinds or {}).items():
        other_kind = (second.kinds or {}).get(name, kind)
        if kind["kind"] != other_kind["kind"]:
            return (
                f"the column {name!r} is a {kind['kind']} in one, and a {other_kind['kind']} in "
                "the other. Fit them with the same --category-columns or --number-columns"
            )
        if kind.get("words") != other_kind.get("words"):
            return f"in only one, the column {name!r} held words before it held numbers"
        if kind.get("is_time") != other_kind.get("is_time"):
            return f"only one has {name!r} as its --time-column"
    return None


def joined(formats: Sequence[InputFormat]) -> InputFormat:
    """The first one's columns keep their places. Of the others' rare categories nothing is kept."""
    first = formats[0]
    salt = first.salt or raw.new_salt()
    kinds: dict[str, Kind] = dict(first.kinds or {})
    tallies = {name: Counter(tally) for name, tally in (first.tallies or {}).items()}
    waiting = dict(first.waiting or {})
    for other in formats[1:]:
        waiting |= other.waiting or {}
        for name, kind in (other.kinds or {}).items():
            own: Kind = kinds.get(name, kind | {"is_late": True})
            if "values" in kind:
                values = list(dict.fromkeys([*own["values"], *kind["values"]]))
                own = own | {"values": values, "size": max(own["size"], kind["size"])}
                theirs = (other.tallies or {}).get(name, {})
                for value in kind["values"]:
                    count = theirs.get(raw.tally_key(value, other.salt or ""), 1)
                    tallies.setdefault(name, Counter())[raw.tally_key(value, salt)] += count
            else:
                own = own | {"gaps": bool(own.get("gaps") or kind.get("gaps"))}
            kinds[name] = own
    for name, kind in kinds.items():
        if "values" in kind:
            tally = tallies.get(name, Counter())
            kinds[name] = kind | {"values": raw.commonest(kind["values"], tally, salt)}
    return replace(
        first,
        shape=(len(kinds),),
        columns=list(kinds),
        kinds=kinds,
        salt=salt,
        tallies={name: dict(tally) for name, tally in tallies.items()},
        waiting={name: why for name, why in waiting.items() if name not in kinds},
    )
