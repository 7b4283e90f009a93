"""The trainer behind the `camels` command. Its modules are internal: the command is the API."""
