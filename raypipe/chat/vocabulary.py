"""Rendered chats to ids and labels, with the tokenizer as transformers builds it."""

from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from raypipe.chat.fragments import Fragments, cut
from raypipe.chat.passages import PassageEncoder
from raypipe.chat.template import Span, control
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.long_words import refuse_long_words
from raypipe.util.arrays import Array, id_dtype
from raypipe.util.documents import Documents, masked


class ChatVocabulary:
    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self.encoder, self.named_tokens = tokenizer.inference.encoder, tokenizer.inference.named_tokens
        self.identity = tokenizer.chat_identity
        """What a chat encoder's fingerprint takes from the vocabulary. Loader states hold it, so it never changes."""
        self.passages = _passage_encoder(self.encoder)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_backend"}

    def try_passages(self, text: str, spans: list[Span]) -> None:
        """Do without them if even this sample needs the reference, as where control tokens swallow line breaks."""
        if (
            self.passages
            and not self.passages.encode(Fragments.of([cut(text, spans, self.passages.controls) or []]))[1][0]
        ):
            self.passages = None

    def encode(self, rendered: list[tuple[str, list[Span]]]) -> Documents:
        """Each text comes with its trained spans. A token that overlaps one is trained."""
        if not self.passages:
            return self._encode_by_reference(rendered)
        chats = [cut(text, spans, self.passages.controls) for text, spans in rendered]
        documents, is_sure = self.passages.encode(Fragments.of([chat or [] for chat in chats]))
        others = np.flatnonzero(~is_sure | np.array([chat is None for chat in chats], bool))
        if not len(others):
            return documents
        order = np.arange(len(documents))
        order[others] = len(documents) + np.arange(len(others))
        return Documents.join([documents, self._encode_by_reference([rendered[index] for index in others])]).take(order)

    def _encode_by_reference(self, rendered: list[tuple[str, list[Span]]]) -> Documents:
        refuse_long_words(text for text, _ in rendered)
        backend, true_ids = self._backend
        encodings = backend.encode_batch([text for text, _ in rendered], add_special_tokens=False)
        ids, masks = [], [np.zeros(0, bool)]
        for encoding, (_, spans) in zip(encodings, rendered):
            ids.append(encoding.ids)
            starts, stops = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2).T
            # Spans are in order, so a token overlaps one if more of them start before its end than stop by its start.
            firsts, lasts = np.array([span for span in spans if span[0] < span[1]], np.int64).reshape(-1, 2).T
            masks.append(firsts.searchsorted(stops) > lasts.searchsorted(starts, "right"))
        tokens = true_ids[np.fromiter(chain.from_iterable(ids), np.int64)]
        return Documents.of(tokens, np.fromiter(map(len, ids), np.int64), labels=masked(tokens, np.concatenate(masks)))

    @cached_property
    def _backend(self) -> tuple[tokenizers.Tokenizer, Array]:
        """A tokenizer that knows each control token by its bracketed id only, and the true id of each of its ids."""
        backend = tokenizers.Tokenizer.from_str(self.encoder.text_only_json)
        backend.encode_special_tokens, backend.post_processor = True, None
        specials = {token: added for token, added in backend.get_added_tokens_decoder().items() if added.special}
        backend.add_tokens(
            [
                tokenizers.AddedToken(control(token), lstrip=old.lstrip, rstrip=old.rstrip, normalized=old.normalized)
                for token, old in specials.items()
            ]
        )
        true_ids = np.arange(self.encoder.size + len(specials))
        true_ids[[backend.token_to_id(control(token)) for token in specials]] = list(specials)
        return backend, true_ids.astype(id_dtype(self.encoder.size - 1))


_passage_encoder = lru_cache(4)(PassageEncoder.of)
