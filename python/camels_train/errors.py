class UserError(Exception):
    """A fault that the user can mend. The command prints the message, with no traceback."""
