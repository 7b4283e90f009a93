"""What each column of a table is: the label, the task, the time, a kind of feature, or none."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from camels_train.config.settings import flag
from camels_train.data import labels, limits
from camels_train.data.inputs import InputFormat
from camels_train.data.table import ids, label_column, later, media, pictures
from camels_train.data.table.header import find, key
from camels_train.data.table.kinds import (
    FREE_TEXT,
    IDS,
    KINDS,
    NAMES,
    WAITING,
    feature_kind,
    fit_kind,
    kind_of,
)
from camels_train.data.table.layout import LABEL_NAMES, TASK_NAMES, Expected, names_in
from camels_train.data.table.sheet import Sheet, is_text
from camels_train.messages import listed


@dataclass
class Roles:
    label: str | None = None
    task: str | None = None
    time: str | None = None
    id: str | None = None
    weight: str | None = None
    kinds: dict[str, str] = field(default_factory=dict)  # of the features
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    waiting: dict[str, str] = field(default_factory=dict)  # as in `InputFormat`


def _likely_id(sheet: Sheet, names: list[str]) -> str | None:
    """Among columns that are no inputs, one whose cells nearly all differ, but no row number."""

    def is_id(name: str) -> bool:
        cells = sheet.frame[name]
        if not ids.is_named_as_id(name):
            kind = "" if ids.names_row_numbers(name) else feature_kind(sheet, name)
            if kind != IDS and not (kind == NAMES and ids.are_codes(cells)):
                return False
        return bool(0 < 0.9 * cells.count() <= sheet.text(name).nunique())

    return max(filter(is_id, names), key=ids.is_named_as_id, default=None)


def _feature_kind(sheet: Sheet, name: str, expected: Expected, stated: str | None) -> str:
    """Of a column that the model does not have."""
    fewest_rows = expected.settings.min_category_rows
    if was := later.why_it_waits(name, expected):
        return stated or later.kind_now(sheet, name, was, fewest_rows)
    if expected.columns:
        return "not among the model's columns"
    if stated or expected.inputs:
        return stated or "number"
    if pictures.holds_images(sheet, name) and kind_of(sheet, name) != "category":
        return pictures.NOT_FOUND if expected.for_fit else "images, beside other columns"
    return fit_kind(sheet, name, fewest_rows) if expected.for_fit else feature_kind(sheet, name)


def _named(sheet: Sheet, names: Sequence[str], given: str, setting: str) -> str | None:
    found = find(names, given)
    if len(found) != 1:
        sheet.problems.append(
            f"{flag(setting)} names {given!r}, and it has no column named so. Its columns: "
            f"{listed(sheet.header)}."
        )
    return found[0] if len(found) == 1 else None


def _usual(names: Sequence[str], usual: Sequence[str]) -> list[str]:
    """The first of the usual names needs no choice, whatever stands beside it."""
    return find(names, usual[0]) or [name for name in names if key(name) in set(map(key, usual))]


def _is_doubtful(sheet: Sheet, label: str, names: list[str]) -> bool:
    """Whether a column with a label's name may just as well be a feature."""
    place = names.index(label)
    is_coordinate = (
        key(label) == "y" and len(names) > 2 and "x" in map(key, names[place - 1 : place])
    )
    is_inside = key(label) != "label" and 0 < place < len(names) - 1
    others = (name for name in names if name != label and is_text(sheet.frame[name]))
    return is_coordinate or (is_inside and any(kind_of(sheet, n) == "category" for n in others))


def _holds_tags(sheet: Sheet, name: str) -> bool:
    if key(name) == "tags":
        return True
    if not label_column.holds_lists(sheet, name):
        return False
    entries = sheet.frame[name].iloc[:100].explode().dropna()
    return bool(len(entries)) and all(isinstance(entry, str) for entry in entries)


def _evident_label(sheet: Sheet, names: list[str]) -> list[str]:
    """The only column that is left, or that holds classes or tags, or words at either end."""
    names = [name for name in names if not media.holds_splits(sheet, name)]
    if named := [name for name in names if name in sheet.named]:
        return named
    if tagged := [name for name in names if _holds_tags(sheet, name)]:
        return tagged
    if len(names) > 1:
        words = [name for name in names if kind_of(sheet, name) == "category"]
        return words if words in (names[:1], names[-1:]) else []
    return names if len(sheet.header) > 1 else []


def _has_a_class(sheet: Sheet, name: str, classes: Sequence[str]) -> bool:
    cells = labels.as_known(sheet.coded(name)[1].tolist(), classes)
    return _holds_tags(sheet, name) or not set(cells).isdisjoint(classes)


def _label(
    sheet: Sheet, names: list[str], taken: Collection[str], expected: Expected
) -> str | None:
    """``taken`` are the columns for an encoder."""
    is_needed = not expected.is_query
    if given := expected.given_label:
        return (
            _named(sheet, names, given, "label_column") if is_needed or find(names, given) else None
        )
    found = _usual(names, expected.labels)
    is_last_taken = len(names) > 1 and expected.for_fit and sheet.header[-1] in taken
    if not found and expected.has_no_header and is_needed and not is_last_taken:
        return names[-1] if names else None
    inputs = expected.inputs
    has_one_input = inputs and (inputs.text_column or inputs.takes_images) and is_needed
    if not found and (expected.for_fit or has_one_input):
        found = [] if is_last_taken else _evident_label(sheet, names)
        if expected.classes and not expected.adds_classes:  # or else it would score 0
            found = [name for name in found if _has_a_class(sheet, name, expected.classes)]
        sheet.notes += [
            f"{name!r} is a guess at the label. --label-column names another." for name in found
        ]
        if len(found) == 1:
            return found[0]
    if len(found) == 1 and (expected.inputs or not _is_doubtful(sheet, found[0], names)):
        return found[0]
    if is_needed and len(sheet.header) == 1 and not inputs:
        sheet.problems.append("it has one column. Separate cells by commas, semicolons or tabs.")
    elif is_needed and not names:
        sheet.problems.append("it has no column that could be the label.")
    elif is_needed:
        fault = f"no column is named {', '.join(LABEL_NAMES[:-1])} or {LABEL_NAMES[-1]}"
        fault = (
            f"{' or '.join(map(repr, found))} may be the label, or a feature" if found else fault
        )
        marks = [name for name in names if set(sheet.coded(name)[1]) == {"0", "1"}]
        as_tags = f" If each of several marks a tag, name them all: {','.join(marks[:3])}."
        advice = as_tags if marks[1:] and expected.for_fit else ""
        sheet.problems.append(f"{fault}. Give --label-column, one of: {listed(names)}.{advice}")
    return None


def _match_the_models_columns(sheet: Sheet, columns: list[str]) -> None:
    present, own = set(sheet.header), set(columns)
    spelt_otherwise, lacking = [name for name in sheet.header if name not in own], []
    for name in (name for name in columns if name not in present):
        if len(found := find(spelt_otherwise, name)) == 1:
            sheet.rename(found[0], name)
            spelt_otherwise.remove(found[0])
        else:
            lacking.append(repr(name))
    if lacking:
        noun = "columns" if lacking[1:] else "column"
        sheet.problems.append(f"it lacks the {noun} {listed(lacking)}, which the model takes.")


def _match_the_models_text(sheet: Sheet, column: str, expected: Expected) -> None:
    """As the only input, it cannot be mistaken for another, whatever it is named."""
    names = [n for n in sheet.header if not ids.names_row_numbers(n)]
    names = [name for name in names if name not in _usual(names, expected.labels)]
    if not find(sheet.header, column) and (text := media.main_text(sheet, names, len(names) <= 2)):
        sheet.rename(text, column)
        if text != "text":
            sheet.notes.append(f"{text!r} is read as the text. If that is a row, give --no-header.")


def _match_the_models_image(sheet: Sheet, inputs: InputFormat) -> None:
    """A metadata file calls it file_name, and `datasets` calls it image."""
    own = inputs.image_columns
    if len(own) == 1 and not find(sheet.header, own[0]):
        found = [name for name in sheet.header if pictures.holds_images(sheet, name)]
        if len(found) == 1:
            sheet.rename(found[0], own[0])


def _media(
    sheet: Sheet, free: list[str], unclaimed: list[str], expected: Expected
) -> dict[str, str]:
    """The columns for an encoder, unless the model knows its columns."""
    inputs, wishes = expected.inputs, expected.for_fit
    if inputs and inputs.takes_images and not inputs.columns:
        found = [name for name in free if pictures.holds_images(sheet, name)]
        if found[1:]:
            sheet.problems.append(f"the model takes one image, and it has {listed(found)}.")
        return dict.fromkeys(found, "image")
    if wishes is None:
        return {}
    if wishes.text_column:
        text = _named(sheet, free, wishes.text_column, "text_column")
        return {text: "text"} if text else {}
    stated = (_named(sheet, free, name, "text_columns") for name in names_in(wishes.text_columns))
    return media.find(sheet, unclaimed, expected, list(filter(None, stated)))


def _as_a_last_resort(sheet: Sheet, roles: Roles, expected: Expected) -> dict[str, str]:
    """For a first table that has no other input: its images wherever they are, or short texts."""
    names = [name for name, why in roles.left_out.items() if not why.startswith("--")]
    if images := [name for name in names if pictures.holds_images(sheet, name)]:
        return dict.fromkeys(images if expected.for_fit else images[:1], "image")
    texts = [name for name in names if roles.left_out[name] == FREE_TEXT and expected.for_fit]
    return dict.fromkeys(texts, "text")


def _leave_out_labels(sheet: Sheet, roles: Roles, names: list[str]) -> None:
    for name in names:
        if why := media.why_left_out(sheet, name, roles.label):
            roles.left_out[name] = why


def _join(
    sheet: Sheet, roles: Roles, encoded: dict[str, str], stated: dict[str, str], expected: Expected
) -> None:
    """Puts the columns for an encoder before those of the others that are learned with them."""
    wishes = expected.for_fit
    if wishes is None or wishes.text_column or wishes.has_one_input:
        main = next(iter(encoded))
        others = [name for name in (*encoded, *roles.kinds) if name != main]
        roles.left_out |= dict.fromkeys(others, f"the {encoded[main]} is the whole input")
        roles.kinds = {main: encoded[main]}
        return
    limits.check(sheet.name, len(encoded), limits.MEDIA_COLUMNS, "columns of text or images")
    named = {*stated, *(n for each in names_in(wishes.text_columns) for n in find(encoded, each))}
    texts = [name for name, kind in encoded.items() if kind == "text"]
    _leave_out_labels(sheet, roles, [name for name in (*texts, *roles.kinds) if name not in named])
    encoded = {
        name: kind for name, kind in encoded.items() if name not in roles.left_out
    } or encoded
    plain = {name: kind for name, kind in roles.kinds.items() if name not in roles.left_out}
    if not any(name in stated or sheet.frame[name].nunique(dropna=False) > 1 for name in plain):
        roles.left_out |= dict.fromkeys(plain, "the same in all rows")
        plain = {}
    roles.kinds = dict(sorted(encoded.items())) | plain  # one order, so that runs can be merged


def assign(sheet: Sheet, expected: Expected) -> Roles:
    """A model that knows its columns takes just those, each as the kind that it knows."""
    settings, inputs, roles = expected.settings, expected.inputs, Roles()
    is_query = expected.is_query
    if inputs and inputs.text_column:
        _match_the_models_text(sheet, inputs.text_column, expected)
    elif inputs:
        _match_the_models_image(sheet, inputs)
    label_column.join_marks(sheet, expected.given_label)
    later.add_lacking(sheet, inputs)
    _match_the_models_columns(sheet, expected.columns)
    known = set(expected.columns)
    free = [name for name in sheet.header if name not in known]
    if repeated := [
        repr(name) for name in sheet.repeated if name in known or not (is_query and known)
    ]:
        sheet.problems.append(f"several columns are named {listed(repeated)}. Rename them.")

    def listed_in(setting: str) -> list[str]:
        given = names_in(getattr(settings, setting))
        given = [name for name in given if inputs is None or find(sheet.header, name)]
        return [found for name in given if (found := _named(sheet, sheet.header, name, setting))]

    roles.left_out = dict.fromkeys(listed_in("ignore_columns"), "--ignore-columns")
    given_id = expected.for_learning and expected.for_learning.id_column
    if given_id and (found := _named(sheet, sheet.header, given_id, "id_column")):
        roles.id, roles.left_out[found] = found, "--id-column"
    weight = expected.for_learning and expected.for_learning.weight_column
    if weight and (found := _named(sheet, free, weight, "weight_column")):
        roles.weight, roles.left_out[found] = found, "--weight-column"
    stated = dict.fromkeys(listed_in("category_columns"), "category")
    stated |= dict.fromkeys(listed_in("number_columns"), "number")
    if settings.time_column and not is_query:
        roles.time = _named(sheet, sheet.header, settings.time_column, "time_column")
    if settings.task_column and (inputs is None or find(free, settings.task_column)):
        roles.task = _named(sheet, free, settings.task_column, "task_column")
    elif not settings.task_column and (not expected.for_fit or expected.for_fit.has_tasks):
        taken = {*roles.left_out, *stated, *find(free, settings.label_column)}
        tasks = _usual([name for name in free if name not in taken], TASK_NAMES)
        roles.task = tasks[0] if tasks else None
    for name in free:
        if name not in stated and ids.holds_row_numbers(name, sheet.frame[name]):
            roles.left_out.setdefault(name, IDS if sheet.frame[name].count() else "empty")
    free = [name for name in free if name not in (roles.task, roles.time)]
    unclaimed = [name for name in free if name not in roles.left_out and name not in stated]
    encoded = _media(sheet, free, unclaimed, expected)
    free = [name for name in free if name not in encoded]
    eligible = free if settings.label_column else [n for n in free if n not in roles.left_out]
    roles.label = _label(sheet, eligible, encoded, expected)

    for name in (name for name in free if name != roles.label and name not in roles.left_out):
        kind = _feature_kind(sheet, name, expected, stated.get(name))
        (roles.kinds if kind in KINDS else roles.left_out)[name] = kind
        if kind in WAITING and later.why_it_waits(name, expected) in (None, "empty"):
            roles.waiting[name] = WAITING[kind]
    if not (encoded or roles.kinds or inputs):
        encoded = _as_a_last_resort(sheet, roles, expected)
        roles.left_out = {name: why for name, why in roles.left_out.items() if name not in encoded}
    if encoded:
        _join(sheet, roles, encoded, stated, expected)
    elif inputs and known:
        kinds = inputs.kinds or {}
        present = [name for name in expected.columns if name in sheet.frame]
        own = {name: kinds[name]["kind"] if kinds else "number" for name in present}
        if expected.for_learning:
            for name in own:
                if later.has_turned_to_numbers(sheet, name, kinds[name], stated.get(name, "")):
                    own[name] = "number"
        if inputs.is_joined:
            _leave_out_labels(sheet, roles, [name for name in roles.kinds if name not in stated])
        roles.kinds = own | {n: kind for n, kind in roles.kinds.items() if n not in roles.left_out}
    elif roles.time and not inputs and kind_of(sheet, roles.time) == "date":
        roles.kinds[roles.time] = "date"
    for name, kind in roles.kinds.items():
        if kind == "category":
            sheet.restore_spelling(name)
    used = {*roles.kinds, roles.label, roles.task, roles.time}
    roles.left_out = {
        n: roles.left_out[n] for n in sheet.header if n in roles.left_out.keys() - used
    }
    roles.waiting = {name: why for name, why in roles.waiting.items() if name not in used}
    if expected.for_learning and not given_id:
        roles.id = _likely_id(sheet, [name for name in roles.left_out if name != roles.weight])
    return roles
