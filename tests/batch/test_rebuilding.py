"""What trainers do to a batch on its way to the model."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import raypipe
from raypipe import Batch
from tests import writers
from tests.support import gradients, numbered, pipeline, plain, random_lengths, run, tiny_llama


@pytest.fixture
def source(tmp_path):
    return pipeline(writers.megatron(tmp_path / "a.bin", numbered(random_lengths(14, 6))), micro_size=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch,
        lambda batch: batch.to("cpu"),
        lambda batch: batch.split_sequence(1, 2),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        copy.deepcopy,
    ],
)
@pytest.mark.parametrize("to_mapping", [dict, lambda batch: copy.deepcopy(dict(sorted(batch.items()))), Batch.items])
def test_a_rebuilt_batch_has_its_keys_and_attributes(source, change, to_mapping):
    with source.loader(engine="local", rank=1, world_size=2) as loader:
        for batch in map(change, loader):
            rebuilt = type(batch)(to_mapping(batch))
            again = type(rebuilt)(to_mapping(rebuilt))
            assert plain(again) == plain(batch)
            assert again.scale(torch.tensor(3.0)) == batch.scale(torch.tensor(3.0))
            assert loader.state_dict(after=again) == loader.state_dict()


def test_a_batch_rebuilt_from_other_ids_has_its_keys_and_refuses_to_guess_the_rest(source):
    batches = run(source)
    earlier, _ = map(dict, batches[:2])
    rebuilt = Batch(earlier)
    assert torch.equal(rebuilt.to("cpu")["labels"], batches[0]["labels"])
    assert "input_ids" in repr(pickle.loads(pickle.dumps(rebuilt)))
    for ask in lambda: rebuilt.step, lambda: rebuilt.lengths, lambda: rebuilt.scale(torch.ones(())):
        with pytest.raises(AttributeError, match="rebuilt from other ids"):
            ask()


def test_changing_the_keys_of_a_copy_leaves_the_batch_alone(source):
    batch = run(source)[0]
    before = plain(batch)
    for other in type(batch)(batch), copy.copy(batch), batch.to("cpu"):
        other["use_cache"] = other.pop("labels")
        assert "labels" not in other
    assert plain(batch) == before


def test_a_dropped_batch_is_freed_at_once():
    batch = raypipe.collate([{"input_ids": [1, 2, 3]}])
    held = [weakref.ref(batch["input_ids"]), weakref.ref(batch["labels"].numpy().base)]
    rebuilt = type(batch)(batch)
    gc.disable()
    try:
        del batch, rebuilt
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
def test_compiled_code_can_go_through_a_batch():
    batch = raypipe.collate([{"input_ids": [1, 2, 3]}])
    total = torch.compile(
        lambda batch: sum(value.sum() for _, value in batch.items() if torch.is_tensor(value)),
        backend="eager",
        fullgraph=True,
    )
    assert total(batch) == 6 - 95 + 3 + 2 * 3


def test_numpy_gives_the_same_keys_as_arrays(source):
    batch = run(source)[0]
    arrays = batch.numpy()
    assert list(arrays) == list(batch)
    for key, value in batch.items():
        assert isinstance(arrays[key], np.ndarray if torch.is_tensor(value) else type(value))
        torch.testing.assert_close(torch.as_tensor(arrays[key]), torch.as_tensor(value))


@pytest.mark.model
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("smoothing", [0.0, 1e-9])  # With smoothing, Trainer pops the labels.
def test_the_stock_trainer_takes_collate_as_it_is(tmp_path, smoothing):
    from transformers import Trainer, TrainingArguments

    examples = [{"input_ids": ids} for ids in numbered([5, 2, 9, 3])]
    expected = tiny_llama()
    expected(**raypipe.collate(examples, layout="padded", pad_id=0)).loss.backward()
    settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "label_smoothing_factor": smoothing}
    args = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", **settings)
    trainer = Trainer(model := tiny_llama(), args, data_collator=raypipe.collate, train_dataset=examples)
    trainer.train()
    moved = [(old - new).flatten() for old, new in zip(expected.parameters(), model.parameters())]
    torch.testing.assert_close(torch.cat(moved), gradients(expected))
