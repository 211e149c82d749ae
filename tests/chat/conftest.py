from tests.tokenize.conftest import chat, tiny

__all__ = ["chat", "tiny"]
