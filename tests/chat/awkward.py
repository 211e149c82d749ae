"""Small tokenizers in the layouts of real ones, and strings that are hard on them."""

import json
import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.model_files import ModelFiles
from tests.tokenize.tiny import SPECIALS

WORDS = ["a", "ab", "assistant", "user", ":", ".", "12", "'s", "<", ">", '"', "é", "e", "你", "🙂"]
WORDS += [" ", " ", "  ", "\n", "\n\n", "\t", "\u2003", "\x1c"]
RARE = ["\u0301", "\u0323", "\u0958", "\u212b", "\x04", "▁", "<0x61>", "<think>", "</think>", "<left>", "<right>"]


def text(rng, most, rare=RARE):
    return "".join(rng.choice(rare if rng.random() < 0.04 else WORDS) for _ in range(rng.randint(0, most)))


def _bytes(**settings):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | settings)


def _spaces(scheme, split=False):
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)


_LINES = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"\d|\.\n*"), "isolated"), _bytes(use_regex=False)])
LAYOUTS = {
    "bytes": (None, _bytes()),
    "composing": (normalizers.NFC(), _LINES),
    "prefix space": (None, _bytes(add_prefix_space=True)),
    "stripping": (None, _bytes()),
    "replacing": (normalizers.Replace(" ", "▁"), None),
    "first": (None, _spaces("first")),
    "always": (None, _spaces("always", split=True)),
    "never": (None, _spaces("never")),
    "prepending": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "trimming": (normalizers.Strip(), _bytes()),
}
UNSUITED = {"prepending", "trimming"}


@cache
def _trained(layout):
    """Its merges cross every kind of edge. A byte-level one lacks the bytes of the rare strings."""
    rng, trained = random.Random(0), Tokenizer(models.BPE())
    trained.normalizer, trained.pre_tokenizer = LAYOUTS[layout]
    corpus = [text(rng, 8, WORDS) for _ in range(500)] + ["system tool x 0123456789 QA()[]{}/"]
    trained.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=250, show_progress=False))
    spec = json.loads(trained.to_str())
    if "ByteLevel" not in str(spec["pre_tokenizer"]):
        vocabulary, spec["model"]["byte_fallback"] = spec["model"]["vocab"], True
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    trained, strips = Tokenizer.from_str(json.dumps(spec)), layout == "stripping"
    trained.add_special_tokens(
        [AddedToken(name, lstrip=strips and name == "<eos>", rstrip=strips and name == "<user>") for name in SPECIALS]
    )
    sided = [AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)]
    trained.add_tokens([AddedToken("<think>", normalized=False), "</think>", *sided])
    return trained.to_str().encode()


def tokenizer(layout, template=None):
    files = {
        "tokenizer.json": _trained(layout),
        "tokenizer_config.json": b'{"bos_token": "<bos>", "eos_token": "<eos>"}',
    }
    return HuggingFaceTokenizer(ModelFiles(layout, files), chat_template=template)


def as_lists(documents):
    """Each one's ids and labels."""
    bounds = zip(documents.offsets, documents.offsets[1:])
    return [[column[start:stop].tolist() for column in documents.token_columns.values()] for start, stop in bounds]
