"""What runs in the second environment of peers, where raypipe is not installed. It reads stdin and prints JSON.

`tokenizers` 1.0 cannot share an environment with transformers, which would also try to import Mistral's package.
"""

import gc
import json
import sys
import time
from importlib.metadata import distribution

import numpy as np
import sentencepiece
import tokenizers

_BATCH_TEXTS = 1000


def encode(file: str) -> dict[str, float]:
    texts, tokenizer = json.load(sys.stdin), tokenizers.Tokenizer.from_file(file).compile()
    plain = {"add_special_tokens": False, "encode_special_tokens": True, "padding": None, "truncation": None}
    tokenizer.encode_batch([""], **plain)
    gc.collect()
    started, tokens = time.perf_counter(), 0
    for first in range(0, len(texts), _BATCH_TEXTS):
        encodings = tokenizer.encode_batch(texts[first : first + _BATCH_TEXTS], **plain)
        tokens += len(np.concatenate([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]))
    return {"rate": tokens / (time.perf_counter() - started) / 1e6, "tokens": tokens}


def mistral() -> list[tuple[str, float]]:
    """Each token of Mistral 7B with its score, from Mistral's own package. The hub gives it only after a login."""
    file = distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    model = sentencepiece.SentencePieceProcessor(model_file=str(file))
    return [(model.id_to_piece(token), model.get_score(token)) for token in range(len(model))]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
