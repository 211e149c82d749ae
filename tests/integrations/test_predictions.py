"""PipelineTrainer's predictions and metrics, and the tokenizer that it saves."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, Trainer

import raypipe
from raypipe import ConfigError
from raypipe.integrations.transformers import PipelineTrainer
from tests import writers
from tests.integrations import runs
from tests.support import documents, pipeline, run, tiny_llama
from tests.tokenize import tiny

pytestmark = pytest.mark.model


@pytest.fixture
def data(tmp_path):
    return runs.corpus(tmp_path / "a.parquet", 11)


def padded(examples):
    return dict(raypipe.collate(examples, layout="padded", pad_id=0))


@pytest.mark.parametrize(
    "settings",
    [{}, {"shape": "static"}, {"strategy": "none"}, {"layout": "padded", "pad_id": 0, "padding_side": "left"}],
)
def test_predictions_have_a_row_for_each_record_in_stored_order(data, tmp_path, settings):
    source, args = pipeline(data, seq_len=16, micro_size=3, **settings), runs.arguments(tmp_path)
    examples = [{"input_ids": ids} for ids in documents(data)]
    stock = Trainer(tiny_llama(), runs.arguments(tmp_path, per_device_eval_batch_size=64), padded).predict(examples)
    trainer = PipelineTrainer(tiny_llama(), args, pipeline=source)
    found = trainer.predict(source)
    is_real = np.arange(stock.label_ids.shape[1]) < [[len(example["input_ids"])] for example in examples]
    assert np.array_equal(found.label_ids, stock.label_ids)
    assert np.allclose(found.predictions[is_real], stock.predictions[is_real], atol=1e-5)
    assert (found.predictions[~is_real] == -100).all()
    assert found.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"])
    assert [segment.record for segment in trainer.predicted_segments] == list(range(11))


def test_compute_metrics_sees_what_was_made_of_the_logits(data, tmp_path):
    def accuracy(found):
        assert [row[row >= 0].tolist() for row in found.inputs] == documents(data)
        best, _ = found.predictions
        return {"right": (best[:, :-1] == found.label_ids[:, 1:])[found.label_ids[:, 1:] >= 0].sum()}

    source = pipeline(data, seq_len=16)
    args = runs.arguments(tmp_path, max_steps=12, eval_strategy="steps", eval_steps=12, include_for_metrics=["inputs"])
    options = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda x, _: (x.argmax(-1), x.amax(-1))}
    trainer = PipelineTrainer(model := tiny_llama(), args, pipeline=source, eval_pipeline={"all": source}, **options)
    trainer.train()
    ids = map(torch.tensor, documents(data))
    right = sum(int((model(one[None]).logits[0, :-1].argmax(-1) == one[1:]).sum()) for one in ids)
    assert runs.logged(trainer.state.log_history, "eval_all_right") == [right] != [0]


def test_a_pipeline_without_labels_gives_predictions_alone(data, tmp_path):
    source = pipeline(data, seq_len=16, labels="none")
    trainer = PipelineTrainer(tiny_llama(), runs.arguments(tmp_path), pipeline=source, compute_metrics=pytest.fail)
    found = trainer.predict(source)
    assert (len(found.predictions), found.label_ids, "test_loss" in found.metrics) == (11, None, False)


def test_an_eval_dataset_can_be_collated_by_raypipe(data, tmp_path):
    source, examples = pipeline(data, seq_len=16), [{"input_ids": ids} for ids in documents(data)]
    args = runs.arguments(tmp_path, per_device_eval_batch_size=64)
    trainer = PipelineTrainer(tiny_llama(), args, pipeline=source, eval_dataset=examples, data_collator=raypipe.collate)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.evaluate(source)["eval_loss"])


def test_the_model_is_checked_against_a_pipeline_that_it_meets_later(data, tmp_path):
    from tests.batch.test_check_model import tiny

    source = pipeline(data, seq_len=16, layout="padded", pad_id=0)
    trainer = PipelineTrainer(tiny("bloom"), runs.arguments(tmp_path), pipeline=source)
    for use in trainer.predict, trainer.evaluate:
        with pytest.raises(ConfigError, match="see each other"):
            use(pipeline(data, seq_len=16))


def test_predictions_for_pairs_are_refused(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    source = pipeline(path, {"type": "byte"})
    with pytest.raises(ConfigError, match="Remove compute_metrics"):
        PipelineTrainer(
            tiny_llama(259), runs.arguments(tmp_path), pipeline=source, eval_pipeline=source, compute_metrics=dict
        )


@pytest.mark.parametrize("is_given", [False, True])
def test_a_saved_model_has_the_tokenizer_and_the_template_that_it_was_trained_with(tmp_path, is_given):
    chat, out = [tiny.user(), tiny.reply()], tmp_path / "out"
    tokenizer = {"path": tiny.save_tokenizer(tmp_path), "chat_template": tiny.TEMPLATE}
    source = pipeline(writers.jsonl(tmp_path / "a.jsonl", [{"messages": chat}]), tokenizer)
    own = AutoTokenizer.from_pretrained(tmp_path, chat_template="another", padding_side="left")
    own.save_pretrained(out)
    args = runs.arguments(out, max_steps=1)
    trainer = PipelineTrainer(tiny_llama(264), args, pipeline=source, processing_class=own if is_given else None)
    trainer.train()
    trainer.save_model()
    for folder in out, out / "checkpoint-1":
        saved = AutoTokenizer.from_pretrained(folder)
        assert saved.apply_chat_template(chat)["input_ids"] == run(source)[0]["input_ids"][0, :6].tolist()
        assert (saved.padding_side == "left") == is_given
