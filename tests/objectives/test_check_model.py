import pytest
import torch

from raypipe import ConfigError
from tests import writers
from tests.objectives.cases import BYTES, OBJECTIVES, pipeline_of, source_of, tiny
from tests.support import ROBERTA, pipeline, run

pytestmark = pytest.mark.model

MODELS = {
    "masked": ("bert", "ForMaskedLM", {}),
    "classification": ("bert", "ForSequenceClassification", {"num_labels": 4}),
    "contrastive": ("bert", "", {}),
    "generation": ("llama", "ForCausalLM", {}),
}


@pytest.mark.parametrize("suited", MODELS)
def test_a_model_is_accepted_by_its_objective_and_the_others_name_that(tmp_path, caplog, suited):
    family, head, settings = MODELS[suited]
    model = tiny(family, head, **settings)
    for name in OBJECTIVES:
        source = pipeline_of(name, source_of(name, tmp_path / "a.jsonl"))
        if name == suited:
            source.check_model(model)
        else:
            with pytest.raises(ConfigError, match=f"set objective to .*{suited}"):
                source.check_model(model)
    assert not caplog.records
    if suited in ("masked", "classification"):
        with pytest.raises(ConfigError, match=f"`objective: {suited}`"):
            pipeline(tmp_path / "a.jsonl", BYTES, seq_len=32).check_model(model)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_sequence_to_sequence_model_is_refused(tmp_path, name):
    model = tiny("t5", "ForSeq2SeqLM", d_ff=16, d_kv=8, decoder_start_token_id=0)
    with pytest.raises(ConfigError, match="sequence-to-sequence"):
        pipeline_of(name, source_of(name, tmp_path / "a.jsonl")).check_model(model)


@pytest.mark.parametrize(("label", "outputs", "needed"), [(3, 2, 4), (1, 1, 2), (0.5, 2, 1)])
def test_a_head_needs_an_output_for_each_class_or_one_for_a_regression(tmp_path, label, outputs, needed):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": "a", "label": label}])
    source = pipeline(path, BYTES, objective="classification")
    with pytest.raises(ConfigError, match=f"num_labels={needed}"):
        source.check_model(tiny("bert", "ForSequenceClassification", num_labels=outputs))
    source.check_model(tiny("bert", "ForSequenceClassification", num_labels=needed))


@pytest.mark.parametrize("pad_id", [None, 5])
def test_a_causal_classifier_must_know_the_pad_id(tmp_path, pad_id):
    source = pipeline_of("classification", source_of("classification", tmp_path / "a.jsonl"))
    model = tiny("llama", "ForSequenceClassification", num_labels=4, pad_token_id=pad_id)
    with pytest.raises(ConfigError, match=f"pad_token_id to {source.tokenizer.pad_id}"):
        source.check_model(model)
    model.config.pad_token_id = source.tokenizer.pad_id
    source.check_model(model)


@pytest.mark.parametrize("name", ["classification", "contrastive"])
def test_a_plain_module_may_leave_its_head_to_the_loop(tmp_path, caplog, name):
    pipeline_of(name, source_of(name, tmp_path / "a.jsonl")).check_model(torch.nn.Embedding(300, 8))
    assert not caplog.records


def test_the_mask_token_needs_an_embedding(tmp_path):
    source = pipeline(writers.jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), ROBERTA, objective="masked")
    with pytest.raises(ConfigError, match="can hold the id 50264"):
        source.check_model(tiny("roberta", "ForMaskedLM", 50264))


def test_validation_gets_the_masks_of_the_model_that_training_was_shown(tmp_path):
    training = pipeline_of("masked", source_of("masked", tmp_path / "a.jsonl", holdout=5))
    validation = training.validation()
    training.check_model(tiny("modernbert", "ForMaskedLM"))
    assert all("full_attention" in batch["attention_mask"] for batch in run(validation))
