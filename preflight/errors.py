"""The error that means "the user can fix this"."""


class UsageError(Exception):
    """Wrong usage or unusable input. The command prints the message as one line and exits 2."""
