import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raypipe import ConfigError, DataError, collate
from tests.support import plain


def oracle(examples, layout, labels, ignore_index, pad_id, padding_side):
    """The model's arguments, by plain Python."""
    columns = {"input_ids": [], "labels": [], "position_ids": [], "attention_mask": []}
    for example in examples:
        ids, given = example["input_ids"], example.get("labels", example["input_ids"])
        aligned = {"next_token": [ignore_index, *given[1:]], "shifted": [*given[1:], ignore_index]}.get(labels, given)
        for column, values in zip(columns.values(), [ids, aligned, list(range(len(ids))), [True] * len(ids)]):
            column.append(values)
    lengths = [len(example["input_ids"]) for example in examples]
    if layout == "packed":
        del columns["attention_mask"]
        expected = {key: [list(itertools.chain(*rows))] for key, rows in columns.items()}
        edges = [0, *itertools.accumulate(lengths)]
        expected |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "use_cache": False}
        expected |= {"seq_idx": [[number for number, length in enumerate(lengths) for _ in range(length)]]}
        expected |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    else:
        expected = {}
        for (key, rows), fill in zip(columns.items(), [pad_id, ignore_index, 0, False]):
            pads = [[fill] * (max(lengths) - len(row)) for row in rows]
            expected[key] = [row + pad if padding_side == "right" else pad + row for row, pad in zip(rows, pads)]
    if labels == "shifted":
        expected["shift_labels"] = expected["labels"]
    if labels == "none":
        del expected["labels"]
    return expected


@st.composite
def collations(draw):
    options = {
        "layout": draw(st.sampled_from(["packed", "padded"])),
        "labels": draw(st.sampled_from(["next_token", "shifted", "same_position", "none"])),
        "ignore_index": draw(st.sampled_from([-100, -1, 0, 3, 2**40])),
        "pad_id": draw(st.sampled_from([0, 2, 70000])),
        "padding_side": draw(st.sampled_from(["right", "left"])),
    }
    token = st.integers(0, 4) | st.sampled_from([65536, 2**33])
    examples = [
        {"input_ids": ids} for ids in draw(st.lists(st.lists(token, min_size=1, max_size=7), min_size=1, max_size=5))
    ]
    for example in examples:
        if draw(st.booleans()):
            example["labels"] = [draw(token | st.just(options["ignore_index"])) for _ in example["input_ids"]]
    return examples, options


@settings(max_examples=16 * settings.default.max_examples)
@given(collations())
def test_collation_equals_the_oracle(case):
    examples, options = case
    batch, expected = collate(examples, **options), oracle(examples, **options)
    assert {key: value for key, value in plain(batch).items() if key in batch} == expected
    lengths = [len(example["input_ids"]) for example in examples]
    assert batch.lengths.tolist() == lengths
    assert batch.boundaries.tolist() == [0, *itertools.accumulate(lengths)]
    assert batch.attention_mask.tolist() == expected.get("attention_mask", [[True] * sum(lengths)])
    targets = sum(label != options["ignore_index"] for row in expected.get("labels", []) for label in row)
    assert batch.supervised_tokens == batch.step_supervised_tokens == targets
    assert (batch.num_examples, batch.alignment) == (len(examples), options["labels"])
    assert batch.ignore_index == options["ignore_index"]


@pytest.mark.model
def test_packed_equals_the_flattening_collator_of_transformers():
    from transformers import DataCollatorWithFlattening

    examples = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
    batch = collate(examples, layout="packed")
    for key, value in DataCollatorWithFlattening(return_flash_attn_kwargs=True)(examples).items():
        torch.testing.assert_close(batch[key], value)


def test_it_serves_as_a_collate_fn_for_tensors_and_arrays():
    examples = [{"input_ids": torch.tensor([1, 2])}, {"input_ids": np.array([3], np.uint16), "labels": (4,)}]
    (batch,) = torch.utils.data.DataLoader(examples, 2, collate_fn=lambda some: collate(some, layout="packed"))
    assert plain(pickle.loads(pickle.dumps(batch)))["input_ids"] == [[1, 2, 3]]


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_padding_is_removed_and_a_loss_mask_hides_targets(name):
    padded = {"input_ids": [0, 5, 6, 7, 0], "attention_mask": [False, True, True, True, False], name: [0, 0, 0, 0.5, 1]}
    batch = collate([padded, {"input_ids": [8, 9], "seq_lengths": [2]}])
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9]]
    assert batch["labels"].tolist() == [[-100, -100, 7, -100, 9]]


def test_a_data_loaders_pinning_keeps_a_batch_whole(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # Real pinning needs a GPU.
    batch = collate([{"input_ids": [1, 2, 3]}], layout="packed", labels="shifted")
    pinned = torch.utils.data._utils.pin_memory.pin_memory(batch)
    assert plain(pinned) == plain(batch)
    assert pinned["shift_labels"] is pinned["labels"] is not batch["labels"]


def test_to_moves_every_tensor_and_leaves_the_rest():
    batch = collate([{"input_ids": [1, 2, 3]}], layout="packed", labels="shifted")
    moved = batch.to("meta")
    assert {value.device.type for value in moved.values() if torch.is_tensor(value)} == {"meta"}
    assert (moved.lengths.device.type, moved.attention_mask.device.type) == ("meta", "meta")
    assert (moved["max_length_q"], moved.supervised_tokens, batch["input_ids"].device.type) == (3, 2, "cpu")
    assert moved["labels"] is moved["shift_labels"]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"input_ids": []}, "is empty"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [1, -2]}, "negative token id -2"),
        ({"input_ids": [1], "labels": [-1]}, "label -1.*ignore_index"),
        ({"input_ids": [1, 2, 3, 4]}, "4 tokens, more than max_length"),
        ({"input_ids": [1.5]}, "integers"),
        ({"input_ids": [1, 1.5]}, "integers"),
        ({"input_ids": [True]}, "integers"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "2 input_ids but 1 attention_mask"),
        ({"input_ids": [[1], [2, 3]]}, "integers"),
        ({"input_ids": [2**63]}, "integers"),
        ({"ids": [1]}, "input_ids"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "2 input_ids but 1 loss_mask"),
        ({"input_ids": [1], "attention_mask": [0]}, "is empty"),
        ({"input_ids": [1, 2], "seq_lengths": [1, 1]}, "packed already"),
    ],
)
def test_a_bad_example_is_refused_by_its_index(example, message):
    with pytest.raises(DataError, match=f"Example 1 .*{message}"):
        collate([{"input_ids": [1]}, example], layout="packed", max_length=3)


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 0},
        {"pad_id": -1},
        {"pad_id": None},
        {"labels": "next"},
        {"padding_side": "up"},
        {"layout": "flat"},
        {"layout": ["packed"]},
        {"pad_id": False},
    ],
)
def test_a_bad_option_is_refused_by_its_name(options):
    with pytest.raises(ConfigError, match=f"^{next(iter(options))} is"):
        collate([{"input_ids": [1]}], **{"layout": "padded", "pad_id": 0} | options)


def test_no_examples_are_refused():
    with pytest.raises(DataError, match="no examples"):
        collate([], layout="packed")
