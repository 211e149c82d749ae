import random

import pytest

from raypipe.chat.fragments import Fragments, cut
from raypipe.chat.template import control
from raypipe.chat.vocabulary import ChatVocabulary
from tests.chat import awkward

pytestmark = pytest.mark.model


def rendered_chat(rng, controls):
    """Its spans start and stop anywhere, and now and then inside a control token or out of order."""
    parts = [rng.choice(controls) if rng.random() < 0.3 else awkward.text(rng, 3) for _ in range(rng.randint(0, 8))]
    text, is_wild = "".join(parts), rng.random() < 0.1
    places = range(len(text) + 1) if is_wild else [len("".join(parts[:count])) for count in range(len(parts) + 1)]
    edges = sorted(rng.choices(places, k=2 * rng.randint(0, 3)))
    spans = list(zip(edges[::2], edges[1::2]))
    return text, spans[::-1] if rng.random() < 0.03 else spans


@pytest.mark.parametrize("layout", awkward.LAYOUTS)
def test_passages_give_the_ids_and_labels_that_offsets_give(layout):
    rng, vocabulary = random.Random(0), ChatVocabulary(awkward.tokenizer(layout))
    controls = list(map(control, vocabulary.encoder.specials.values()))
    chats = [rendered_chat(rng, controls) for _ in range(3000)]
    chats += [("<right> ", [(7, 8)]), ("a <left>", [(0, 2)]), ("a\x04b", [(1, 2)]), ("e\u0301a", [(1, 3)])]
    expected = awkward.as_lists(vocabulary._encode_by_reference(chats))
    assert awkward.as_lists(vocabulary.encode(chats)) == expected
    for count in range(20):  # Batches with no chat, no passage or no edge.
        assert awkward.as_lists(vocabulary.encode(chats[count : count + count % 3])) == expected[count:][: count % 3]

    assert (vocabulary.passages is None) == (layout in awkward.UNSUITED)
    if passages := vocabulary.passages:
        is_sure = passages.encode(Fragments.of([cut(*chat, passages.controls) or [] for chat in chats]))[1]
        assert is_sure.mean() > (0.5 if layout == "prefix space" else 0.8)


def test_passages_are_given_up_where_a_plain_chat_needs_the_reference():
    vocabulary = ChatVocabulary(awkward.tokenizer("stripping"))
    user = control(vocabulary.encoder.specials["<user>"])
    vocabulary.try_passages(f"{user}a", [])
    assert vocabulary.passages
    vocabulary.try_passages(f"{user}\na", [])
    assert not vocabulary.passages
