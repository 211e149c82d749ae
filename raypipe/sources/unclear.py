"""The refusal of files that do not show what should be read."""

from raypipe.errors import ConfigError


class UnclearFilesError(ConfigError):
    """`settings` holds the source's settings that the message suggests first. `raypipe inspect` writes them."""

    def __init__(self, message: str, **settings: object) -> None:
        super().__init__(message)
        self.settings = settings
