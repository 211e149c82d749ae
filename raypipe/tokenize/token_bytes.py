"""How many bytes of UTF-8 text each token stands for."""

import json
import re

import numpy as np

from raypipe.tokenize.encoder import Encoder
from raypipe.util.arrays import Array

_ONE_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def count_token_bytes(encoder: Encoder, size: int) -> Array:
    """Gives a count for each id below `size`. A special token has 0."""
    spec, reference, counts = json.loads(encoder.json), encoder.reference, np.zeros(size, np.int32)
    tokens, ids = zip(*reference.get_vocab(with_added_tokens=False).items())
    if '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")]):
        counts[list(ids)] = list(map(len, tokens))  # Each character spells a byte, which may be a part of a letter.
    else:  # A token is decoded after another, as a decoder leaves out the space before a text's first word.
        before = reference.encode("a", add_special_tokens=False).ids[-1:]
        alone, *texts = reference.decode_batch(
            [before, *([*before, token] for token in ids)], skip_special_tokens=False
        )
        counts[list(ids)] = [
            1 if _ONE_BYTE.fullmatch(token) else max(len(text.encode()) - len(alone.encode()), 0)
            for token, text in zip(tokens, texts)
        ]
    for number, added in reference.get_added_tokens_decoder().items():
        counts[number] = 0 if added.special else len(added.content.encode())
    return counts
