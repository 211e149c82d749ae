"""The corpus in every form that a contender reads. Each is built when first asked for, and kept."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raypipe
from benchmarks import records, topics, writers
from benchmarks.shape import GPT2, ROWS, SEQ_LEN, SMOLLM2, Input
from benchmarks.writers import Documents

MOST_TEXT_BYTES = 128 * 10**6
TOKEN_FILE_TOKENS = 300 * 10**6
NUM_SOURCES = 64
_SOURCE_DOCUMENT_TOKENS = 512
_SHORT_TOKENS, _RECUT_TOKENS, _DISTINCT_CHARACTERS = 30, 1000, 1000
_GIANTS, _GIANT_SIZE = 20, 2 * 10**6
_PAIR_PART_WORDS, _ID_COPIES = 150, 3
_CHATS_AT_ONCE = 256
_SHARDS, _SHARD_BYTES = 2000, 250 * 10**6
_JSONL_FILES, _JSONL_COPIES, _SORTED_JSONL_SAMPLE = 31, 4, 4
LINKED_FORMS = {"chunks": 200, "megatron": 200, "jsonl": 20, "parquet": 200, "jsonl.zst": 1000}
"""How many links each form has. JSON Lines has few, as it is read through to be counted."""
_TOPIC_CHARACTERS, _TOPIC_LINKS = 4000, 100


class Files(NamedTuple):
    folder: Path
    num_tokens: int
    """What a pass that loses nothing delivers."""


class Data:
    def __init__(self, corpus: Path, scratch: Path, scale: float = 1.0) -> None:
        self.corpus, self.scale = corpus, scale
        files = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in parquet_files(corpus)]
        # Another corpus or scale gets another folder, so kept data is never stale.
        self.root = scratch.resolve() / hashlib.sha256(repr((files, scale)).encode()).hexdigest()[:12]

    def text(self, tokenizer: str, every: int = 1) -> Files:
        """With `every` above 1, a sample of the documents."""
        return self._text(f"text-{every}", tokenizer, lambda: self._texts[::every])

    def inputs(self, layout: str, every: int = 1) -> dict[str, Input]:
        """Gives each kind of record in one of `records.LAYOUTS`. With `every` above 1, the large ones are samples."""

        def write(texts: list[str], folder: Path) -> None:
            table = pa.Table.from_pylist([records.LAYOUTS[layout](text, number) for number, text in enumerate(texts)])
            writers.write_groups(folder, table)

        return {
            kind: Input(
                self._once(f"{layout}-{kind}-{every}", write, texts), sum(map(len, map(str.encode, texts))) / 1e6
            )
            for kind, texts in self.records(every).items()
        }

    def counted_inputs(self) -> dict[str, Input]:
        """Gives the inputs of plain text, each with its number of GPT-2's tokens."""
        inputs = self.inputs("Text").items()
        return {kind: its._replace(num_tokens=len(self._record_ids[kind].tokens)) for kind, its in inputs}

    def id_inputs(self) -> dict[str, Input]:
        """Gives the Latin records as GPT-2's ids. The large inputs hold theirs several times, to last long enough."""

        def write(documents: Documents, folder: Path) -> None:
            writers.write_groups(folder, writers.ids_table(documents))

        inputs = {}
        for kind, its in self._record_ids.items():
            copies = _ID_COPIES if kind in records.LARGE else 1
            tiled = Documents(np.tile(its.tokens, copies), np.tile(its.lengths, copies))
            if kind != "non-Latin":
                inputs[kind] = Input(
                    self._once(f"ids-{kind}", write, tiled), len(tiled.tokens) / 1e6, len(tiled.tokens)
                )
        return inputs

    def records(self, every: int = 1) -> dict[str, list[str]]:
        return {kind: texts[:: every if kind in records.LARGE else 1] for kind, texts in self._records.items()}

    def pairs(self, every: int) -> Files:
        """Three neighbouring parts of a document are a prompt and its two sides. All differ, and all fit a row."""

        def write(folder: Path) -> int:
            # Parts meet between words, as TRL logs a warning wherever a token spans the prompt's end.
            worded = [words for text in self._texts[::every] if len(words := text.split()) >= 3]
            sized = [(words, min(len(words) // 3, _PAIR_PART_WORDS)) for words in worded]
            parts = [[" " + " ".join(its[n * size : (n + 1) * size]) for its, size in sized] for n in range(3)]
            prompts, chosen, rejected = (_tokenize(its, GPT2).lengths for its in parts)
            tokens = 2 * (prompts - 1) + chosen + rejected  # A prompt has no EOS.
            is_kept = (tokens <= SEQ_LEN) & [one != other for one, other in zip(*parts[1:])]
            writers.write_table(folder, pa.table(parts, ["prompt", "chosen", "rejected"]).filter(is_kept))
            return int(tokens[is_kept].sum())

        return self._files(f"pairs-{every}", write)

    def text_with_giants(self) -> Files:
        return self._text("giants", GPT2, lambda: writers.with_giants(self._texts, _GIANTS, _GIANT_SIZE))

    def chats(self, replies: int, turn_bytes: int, every: int) -> Files:
        def write(folder: Path) -> int:
            from transformers import AutoTokenizer

            reference: Any = AutoTokenizer.from_pretrained(SMOLLM2)
            # A control token that is typed in a message is text to raypipe but not to transformers, so there is none.
            typed = re.compile("|".join(map(re.escape, reference.get_added_vocab())))
            texts = [typed.sub(" ", text) for text in self._texts[::every]]
            chats = list(writers.conversations(texts, replies, turn_bytes))
            writers.write_table(folder, pa.table({"messages": chats}))
            parts = (chats[start : start + _CHATS_AT_ONCE] for start in range(0, len(chats), _CHATS_AT_ONCE))
            return sum(len(ids) for part in parts for ids in reference.apply_chat_template(part, return_dict=False))

        return self._files(f"chats-{replies}-{turn_bytes}-{every}", write)

    @cached_property
    def copies(self) -> int:
        """How many times over the token files hold the corpus."""
        return max(round(self.scale * TOKEN_FILE_TOKENS / len(self._documents.tokens)), 1)

    def flat(self) -> Files:
        def write(folder: Path) -> int:
            np.tile(self._documents.tokens, self.copies).tofile(folder / "tokens.bin")
            return len(self._documents.tokens) * self.copies

        return self._files("flat", write)

    def megatron(self, copies: int) -> Files:
        return self._copied("megatron", copies, lambda folder: writers.write_megatron(folder, self._documents))

    def short_megatron(self, copies: int) -> Files:
        def write(folder: Path) -> None:
            writers.write_megatron(folder, writers.cut_at_random(self._documents.tokens, _SHORT_TOKENS))

        return self._copied("short", copies, write)

    def recut_megatron(self, shortest: int) -> Path:
        """The tokens of `flat`, cut at random places. Only documents of a few tokens are then copies of others."""

        def write(folder: Path) -> None:
            tokens = np.tile(self._documents.tokens, self.copies)
            writers.write_megatron(folder, writers.cut_at_random(tokens, _RECUT_TOKENS, shortest))

        return writers.build_once(self.root / f"recut-megatron-{shortest}", write)

    def distinct_text(self) -> Path:
        """The text in short parts that all differ, so that a large holdout still leaves most of it to train on."""

        def write(folder: Path) -> None:
            size = _DISTINCT_CHARACTERS
            parts = (text[start : start + size] for text in self._texts for start in range(0, len(text), size))
            writers.write_table(folder, pa.table({"text": list(dict.fromkeys(parts))}))

        return writers.build_once(self.root / "distinct-text", write)

    def short_sample(self, every: int) -> Files:
        def write(folder: Path) -> int:
            sample = writers.cut_at_random(self._documents.every(every).tokens, _SHORT_TOKENS)
            writers.write_megatron(folder, sample)
            return len(sample.tokens)

        return self._files(f"short-sample-{every}", write)

    def parquet_ids(self, copies: int) -> Files:
        return self._copied(
            "ids", copies, lambda folder: writers.write_table(folder, writers.ids_table(self._documents))
        )

    def linked(self, files: Files, times: int) -> Files:
        """The same files under more names, so that they fit in the page cache however many there are."""

        def write(folder: Path) -> int:
            writers.write_copies(folder, files.folder, times, link=True)
            return files.num_tokens * times

        return self._files(f"{files.folder.name}-linked-{times}", write)

    def jsonl(self, suffix: str) -> Files:
        """The text several times over, in files that each have other documents."""

        def write(folder: Path) -> int:
            for number in range(_JSONL_FILES):
                texts = (self._texts * _JSONL_COPIES)[number::_JSONL_FILES]
                writers.write_jsonl(folder / f"{number:03}{suffix}", "text", texts)
            return len(self._documents.tokens) * _JSONL_COPIES

        return self._files(f"text{suffix}", write)

    def zstd_shards(self, files: int = 1) -> Path:
        """Links to one file, as many and as large as in a published corpus, or so many times as many."""

        def write_one(folder: Path) -> None:
            ends = accumulate(len(text.encode()) for text in cycle(self._texts))
            count = next(count for count, end in enumerate(ends, 1) if end >= self.scale * _SHARD_BYTES)
            writers.write_jsonl(folder / "shard.jsonl.zst", "text", islice(cycle(self._texts), count))

        def write(folder: Path) -> None:
            one = writers.build_once(self.root / "shard", write_one)
            writers.write_copies(folder, one, files * max(round(self.scale * _SHARDS), 1), link=True)

        return writers.build_once(self.root / f"shards-{files}", write)

    def linked_form(self, form: str) -> Path:
        """Links to the corpus as one file, so many that a run does not meet a file twice."""

        def write_one(folder: Path) -> None:
            table = pa.table({"text": self._texts})
            if form == "chunks":
                self._documents.tokens.astype("<u2").tofile(folder / "ids.bin")
            elif form == "megatron":
                writers.write_megatron(folder, self._documents)
            elif form == "parquet":
                writers.write_table(folder, table, 1)
            else:
                writers.write_jsonl(folder / f"text.{form}", "text", self._texts)

        def write(folder: Path) -> None:
            one = writers.build_once(self.root / f"one-{form}", write_one)
            writers.write_copies(folder, one, LINKED_FORMS[form], link=True)

        return writers.build_once(self.root / f"linked-{form}", write)

    def sorted_jsonl(self) -> Path:
        def write(folder: Path) -> None:
            for number, source in enumerate(self._sources()):
                documents = writers.ids_table(source)["input_ids"][: len(source.lengths) // _SORTED_JSONL_SAMPLE + 1]
                writers.write_jsonl(folder / f"{number:03}.jsonl.zst", "input_ids", documents.to_pylist())

        return writers.build_once(self.root / "sorted-jsonl", write)

    def sorted_flat(self) -> Path:
        def write(folder: Path) -> None:
            np.concatenate([source.tokens for source in self._sources()]).tofile(folder / "tokens.bin")

        return writers.build_once(self.root / "sorted-flat", write)

    def sorted_megatron(self) -> Path:
        def write(folder: Path) -> None:
            for number, source in enumerate(self._sources()):
                writers.write_megatron(folder, source, f"{number:03}")

        return writers.build_once(self.root / "sorted-megatron", write)

    def sorted_parquet(self) -> Path:
        def write(folder: Path) -> None:
            for number, source in enumerate(self._sources()):
                path = folder / f"{number:03}.parquet"
                pq.write_table(writers.ids_table(source), path, row_group_size=writers.GROUP_ROWS)

        return writers.build_once(self.root / "sorted-parquet", write)

    def text_by_topic(self) -> Path:
        """Records and row groups of about FineWeb's sizes, linked to be many times what a shuffle may hold."""

        def write(folder: Path) -> None:
            table = topics.by_topic(self._texts, _TOPIC_CHARACTERS)
            table = table.append_column("tokens", [_tokenize(table["text"].to_pylist(), GPT2).lengths])
            topics.write_topics(folder, table, writers.GROUP_ROWS, _TOPIC_LINKS)

        return writers.build_once(self.root / "text-by-topic", write)

    def small_groups_by_topic(self) -> tuple[Path, Path, Path]:
        """Records to train on, stored by topic; the same ones in a random order; and others to validate on."""

        def write(folder: Path) -> None:
            cut = round(0.9 * len(self._texts))  # No text has records on both sides.
            train, validation = (
                topics.by_topic(its, _TOPIC_CHARACTERS) for its in (self._texts[:cut], self._texts[cut:])
            )
            shuffled = train.take(np.random.default_rng(0).permutation(len(train)))
            for name, table in {"sorted": train, "shuffled": shuffled, "validation": validation}.items():
                (folder / name).mkdir()
                pq.write_table(
                    table, folder / name / "000.parquet", row_group_size=writers.GROUP_ROWS // topics.SHRINKING
                )

        root = writers.build_once(self.root / "small-groups-by-topic", write)
        return root / "sorted", root / "shuffled", root / "validation"

    def _sources(self) -> Iterator[Documents]:
        """They count from 1, as 0 is padding."""
        each = int(self.scale * TOKEN_FILE_TOKENS) // NUM_SOURCES
        return (writers.one_source(number + 1, each, _SOURCE_DOCUMENT_TOKENS) for number in range(NUM_SOURCES))

    @cached_property
    def _texts(self) -> list[str]:
        """The corpus, or as much of its beginning as the benchmark has time for."""
        paths = [str(file) for file in parquet_files(self.corpus)]
        source = raypipe.Pipeline({"path": paths}, packing={"seq_len": SEQ_LEN}, batch={"global_size": ROWS})
        texts, size = [], 0
        for text in source.texts():
            texts.append(text)
            if (size := size + len(text.encode())) >= self.scale * MOST_TEXT_BYTES:
                break
        if not texts:
            raise raypipe.DataError(f"The Parquet files in {self.corpus} hold no text.")
        return texts

    @cached_property
    def _documents(self) -> Documents:
        def write(folder: Path) -> None:
            documents = _tokenize(self._texts, GPT2)
            np.savez(folder / "ids", documents.tokens.astype(np.uint16), documents.lengths)

        with np.load(writers.build_once(self.root / "documents", write) / "ids.npz") as saved:
            return Documents(*saved.values())

    @cached_property
    def _records(self) -> dict[str, list[str]]:
        return records.cut(self._texts)

    @cached_property
    def _record_ids(self) -> dict[str, Documents]:
        return {kind: _tokenize(texts, GPT2) for kind, texts in self._records.items()}

    def _once(self, name: str, write: Callable[[Any, Path], None], content: object) -> Path:
        return writers.build_once(self.root / name, lambda folder: write(content, folder))

    def _text(self, name: str, tokenizer: str, choose: Callable[[], list[str]]) -> Files:
        def write(folder: Path) -> int:
            writers.write_table(folder, pa.table({"text": (texts := choose())}))
            return len(_tokenize(texts, tokenizer).tokens)

        return self._files(f"{name}-{Path(tokenizer).name}", write)

    def _copied(self, name: str, copies: int, write_one: Callable[[Path], None]) -> Files:
        def write(folder: Path) -> int:
            writers.write_copies(folder, writers.build_once(self.root / name, write_one), copies)
            return len(self._documents.tokens) * copies

        return self._files(f"{name}-{copies}", write)

    def _files(self, name: str, write: Callable[[Path], int]) -> Files:
        """`write` returns the number of tokens, which is kept beside the folder."""
        count = self.root / f"{name}.json"
        folder = writers.build_once(self.root / name, lambda folder: count.write_text(json.dumps(write(folder))))
        return Files(folder, json.loads(count.read_text()))


def parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.resolve().rglob("*.parquet"))


def _tokenize(texts: Sequence[str], name: str) -> Documents:
    """Without a loader, so that the totals are a check on raypipe's loader too."""
    tokenizer = raypipe.load_tokenizer(name)
    framed = tokenizer.frame(tokenizer.encode_plain(pa.array(texts, pa.large_string())), add_bos=False, add_eos=True)
    return Documents(framed.tokens, framed.lengths)
