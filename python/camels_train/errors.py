class UserError(ValueError):
    """A fault that the user can mend. The command prints the message, with no traceback."""


class Diverged(UserError):
    """The loss is no longer finite."""


class AlreadyLearned(UserError):
    """A further stage was given the data of the last one."""
