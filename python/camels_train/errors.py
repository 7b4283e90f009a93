import importlib.util


class UserError(ValueError):
    """A fault that the user can mend. The command prints the message, with no traceback."""


class Diverged(UserError):
    """The loss is no longer finite."""


class AlreadyLearned(UserError):
    """A further stage was given the data of the last one."""


class NothingToUndo(UserError):
    """No earlier state is kept."""


class RunInUse(UserError):
    """Another process is changing the run."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"{purpose} needs the extra camels-ext[{extra}] ({', '.join(missing)} not found). "
            f'In the source folder: pip install ".[train,{extra}]"'
        )


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    signs = "can't allocate memory", "out of memory", "size calculation overflowed"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
