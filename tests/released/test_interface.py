"""A program that was written against a release keeps working."""

import json

import pytest

from support import released_interface

# These come from the framework's base class, which `signatures` replaces.
INHERITED = {"camels_ext.integrations.lightning.CamelsCallback.on_train_epoch_start"}
# The changelog has the upgrade step for each.
REMOVED_FLAGS = {"train --geometry-pass"}
CHANGED_DEFAULTS = {"KEYWORD_ONLY replay_batch=32": "KEYWORD_ONLY replay_batch=None"}


@pytest.fixture(params=["16cd2cc", "6cff754"])
def release(request, unpack):
    return unpack(request.param, "stored")


def still_accepts(released, today):
    """Parameters may be added, if they are optional and move no positional one.

    A required one may become optional.
    """
    today = [p.partition("=")[0] if p.partition("=")[0] in released else p for p in today]
    positional = [p for p in released if not p.startswith(("KEYWORD_ONLY", "VAR_KEYWORD"))]
    added = set(today) - set(released)
    return (
        set(released) <= set(today)
        and today[: len(positional)] == positional
        and all("=" in p or p.startswith("VAR_") for p in added)
    )


def test_every_released_call_is_still_accepted(release):
    released = json.loads((release / "signatures.json").read_text())
    today = released_interface.signatures("finished/derpp")
    released = {name: own for name, own in released.items() if name not in INHERITED}
    rehearsal = "camels_ext.rehearsal.Rehearsal"
    released[rehearsal] = [CHANGED_DEFAULTS.get(each, each) for each in released[rehearsal]]
    assert released.keys() - today.keys() == set()
    assert [name for name in released if not still_accepts(released[name], today[name])] == []


@pytest.mark.parametrize(
    ("today", "accepted"),
    [
        (["POSITIONAL a", "POSITIONAL b=1", "POSITIONAL c=2"], True),
        (["POSITIONAL a=0", "POSITIONAL b=1"], True),
        (["POSITIONAL a", "POSITIONAL b"], False),
        (["POSITIONAL a", "POSITIONAL c=2", "POSITIONAL b=1"], False),
        (["POSITIONAL a", "POSITIONAL b=2"], False),
        (["POSITIONAL a", "KEYWORD_ONLY b=1"], False),
        (["POSITIONAL a", "POSITIONAL b=1", "KEYWORD_ONLY c"], False),
    ],
)
def test_what_counts_as_a_break(today, accepted):
    assert still_accepts(["POSITIONAL a", "POSITIONAL b=1"], today) == accepted


def test_every_released_flag_takes_what_it_took(release):
    released, today = json.loads((release / "flags.json").read_text()), released_interface.flags()
    released = {name: own for name, own in released.items() if name not in REMOVED_FLAGS}
    for name, before in released.items():
        assert set(before["choices"]) <= set(today[name]["choices"]), name
        assert today[name] | {"choices": []} == before | {"choices": []}, name
    commands = {name.split()[0] for name in released}
    added = (name for name in today.keys() - released.keys() if name.split()[0] in commands)
    assert [name for name in added if today[name]["required"]] == []
