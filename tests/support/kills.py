"""Every state in which a kill can leave a folder."""

import contextlib
import os
import shutil
from pathlib import Path
from unittest import mock

_CHANGES = ("mkdir", "rmdir", "unlink", "replace", "rename", "fsync")


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def states_during(action, folder, store):
    """Copies of ``folder`` in ``store``, as it was before and after each change of ``action``."""
    copies, is_copying = {}, False

    def copy():
        nonlocal is_copying
        if is_copying or not Path(folder).exists():
            return
        is_copying = True
        if (names := tuple(listing(folder))) not in copies:
            copies[names] = shutil.copytree(folder, Path(store, str(len(copies))))
        is_copying = False

    def watched(change):
        def call(*arguments, **keywords):
            copy()
            result = change(*arguments, **keywords)
            copy()
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in _CHANGES:
            stack.enter_context(mock.patch.object(os, name, watched(getattr(os, name))))
        action()
    return list(copies.values())
