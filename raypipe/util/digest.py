"""Hashes that are the same in every process and every release. Stored states and the order rest on them."""

import hashlib
import json


def digest(*parts: object) -> str:
    """Sixteen hex digits for any values that JSON can hold."""
    return digest_bytes(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())


def digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def derive_key(*parts: object) -> int:
    """A 64-bit key. Parts are hashed and never added, so seed 1 in pass 0 is unrelated to seed 0 in pass 1."""
    return int(digest(*parts), 16)


def shortened(text: str) -> str:
    """Gives a short text as it is, and a longer one as its start and a digest, which a state has room for."""
    return text if len(text) <= 32 and text.isascii() else f"{ascii(text)[1:17]}~{digest(text)[:8]}"
