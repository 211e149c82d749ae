import pytest

from tests.tokenize.tiny import TEMPLATE, encode, save_tokenizer


@pytest.fixture(scope="session")
def tiny(folder):
    return save_tokenizer(folder())


@pytest.fixture(scope="session")
def chat(tiny):
    """Encodes one record, or one list of messages."""

    def run(record, template=TEMPLATE, variables=None, **source):
        record = record if isinstance(record, dict) else {"messages": record}
        tokenizer = {"path": tiny, "chat_template": template, "chat_template_kwargs": variables}
        return encode([record], tokenizer, **source)

    return run
