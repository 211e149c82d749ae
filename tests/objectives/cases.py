"""Records and settings for each objective, and tiny models, which several test files share."""

import random

import torch

from tests import writers
from tests.support import pipeline

BYTES = {"type": "byte"}
OBJECTIVES = {
    "masked": ({"type": "masked", "mask_id": 0}, {"text": "text"}),
    "classification": ("classification", {"text": "text", "text_pair": "other"}),
    "contrastive": ("contrastive", {"texts": ["query", "text", "others"], "ignore": ["label"]}),
    "generation": ("generation", {"prompt": "text", "completion": "other", "overlong": "truncate"}),
}
"""Each one's setting, and the settings of a source of `records`."""


def records(count, first=0):
    """Each `text` is unique, and three neighbours share a `query`."""
    chance = random.Random(first)

    def words():
        return "".join(chance.choices("abcdefgh ", k=chance.randint(1, 40))) + "."

    return [
        {
            "id": number,
            "text": f"{number} {words()}",
            "other": words(),
            "query": f"query {number // 3}",
            "others": [words() for _ in range(number % 3)],
            "label": number % 4,
        }
        for number in range(first, first + count)
    ]


def source_of(name, path, count=60, first=0, **settings):
    return {"path": writers.table(path, records(count, first)), "keep": "id", **OBJECTIVES[name][1], **settings}


def pipeline_of(name, sources, **settings):
    return pipeline(sources, BYTES, **{"objective": OBJECTIVES[name][0], "seq_len": 32, "global_size": 6} | settings)


def lines_of(batch):
    """The real tokens of each line, whatever keys hold them."""
    prefixes = [key.removesuffix("input_ids") for key in batch if key.endswith("input_ids") and not batch.is_filler]
    masks = [batch[f"{prefix}attention_mask"].bool() if prefix else batch.attention_mask for prefix in prefixes]
    return [
        line[real].tolist()
        for prefix, mask in zip(prefixes, masks)
        for line, real in zip(batch[f"{prefix}input_ids"], mask)
    ]


def tiny(family, head="", vocab_size=300, **settings):
    """A model of transformers, with weights large enough that attention across documents shows, and no dropout."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "modernbert":
        names = "pad", "bos", "eos", "cls", "sep"
        sizes |= {"local_attention": 8} | {f"{name}_token_id": 0 for name in names}
    config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, initializer_range=0.5, **sizes | settings)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()
