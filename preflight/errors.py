"""The errors that are part of preflight's normal work."""


class UsageError(Exception):
    """Wrong usage or unusable input. The command prints the message as one line and exits 2."""


class Fault(Exception):
    """A failure whose cause the probe knows."""

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(text)
        self.cause = cause


class Skip(Exception):
    """The probe cannot run here."""
