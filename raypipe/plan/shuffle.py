"""How far a stream's pieces are mixed. That is worked out at the start of a run, and kept in its state."""

from typing import NamedTuple


class Shuffle(NamedTuple):
    """The default values give the order of the releases before 0.3.0 to a source that is in no mixture."""

    pieces: int = 0
    """How many pieces are mixed. With 0, those are the pieces that fit one window, or else `open_files` files."""
    memory: int = 0
    """The bytes that the open pieces may take up."""
    salt: int = 0
    """It keeps the sources of a mixture from being shuffled alike, and counts those with the same files from 1."""

    def seed_word(self, fingerprint: str) -> str:
        """Gives what joins the seed, for a source whose files have this fingerprint."""
        return ("", fingerprint, f"{fingerprint} {self.salt}")[min(self.salt, 2)]
