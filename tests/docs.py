"""The manual's examples, and a folder that has what they refer to."""

import re

import torch

from tests import writers
from tests.support import ROOT, real_texts, tiny_llama

CONFIG = "sources: data/\ntokenizer: {type: byte}\npacking: {seq_len: 64}\nbatch: {global_size: 16, micro_size: 4}\n"


def reference(page):
    return (ROOT / f"docs/reference/{page}.md").read_text()


def sections(page):
    """Gives the text under each second-level heading of a reference page. The page's opening has the heading ""."""
    parts = ["", *re.split(r"(?m)^## (.*)\n", reference(page))]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def examples(page, *headings, language="python"):
    """Gives the code blocks of a whole reference page, or of its sections with these headings."""
    text = "".join(sections(page)[heading] for heading in headings) if headings else reference(page)
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def lay_out(folder):
    writers.parquet(folder / "data/a.parquet", text=real_texts(40))
    writers.table(folder / "shards/a.jsonl.zst", [{"text": text} for text in real_texts(40)])
    distinct = list(dict.fromkeys(real_texts()))[:100]  # A copy of a held-out text would be left out too.
    scored = [{"text": text, "score": n % 5, "metadata": {"language": "en"}} for n, text in enumerate(distinct)]
    writers.table(folder / "scored/a.parquet", scored)
    chat = [{"role": "user", "content": "The capital of France?"}, {"role": "assistant", "content": "Paris."}]
    writers.jsonl(folder / "chats.jsonl", [{"messages": chat}])
    writers.jsonl(folder / "pairs.jsonl", [{"prompt": "Two and two?", "chosen": " Four.", "rejected": " Five."}])
    writers.jsonl(folder / "nli.jsonl", [{"premise": "It rains.", "hypothesis": "It is wet.", "verdict": "entailment"}])
    writers.jsonl(folder / "retrieval.jsonl", [{"query": "Capital?", "positive": "Paris.", "negatives": ["Lyon."]}])
    writers.write(folder / "pipeline.yaml", CONFIG)


def given_names(vocab_size=259):
    model = tiny_llama(vocab_size)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}


def run_examples(sources, names):
    for source in sources:
        exec(source, names)
    return names
