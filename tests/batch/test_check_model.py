"""`check_model` on tiny real models. Where a refusal names a remedy, the test applies it."""

import copy
import json
import pickle
import random
import re
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import raypipe
from raypipe import ConfigError
from tests import writers
from tests.support import BERT, GPT2, ROBERTA, pipeline, run, segments_of, tiny_llama, torchrun

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::UserWarning")]

SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
SETTINGS = {
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "rwkv": {"rescale_every": 1},
    "modernbert": {"pad_token_id": 0},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 16},
    "t5": {"d_ff": 16, "decoder_start_token_id": 0},
    "trocr": {"decoder_ffn_dim": 16},
    "big_bird": {"block_size": 2},
}
STORED = [[5, 9, 7, 33, 8], [21, 4, 6], [8, 8, 30, 2, 11, 12], [3, 40]]


def tiny(family, head="CausalLM", **settings):
    torch.manual_seed(0)
    settings = {"vocab_size": 64} | SIZE | SETTINGS.get(family, {}) | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def tuned(kind, **settings):
    import peft

    return peft.get_peft_model(tiny_llama(), getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **settings))


@pytest.fixture
def data(tmp_path):
    return writers.parquet(tmp_path / "a.parquet", input_ids=STORED)


@pytest.fixture
def masked(tmp_path):
    labels = [[-100, 7, *[-100] * (len(ids) - 2)] for ids in STORED]
    return writers.parquet(tmp_path / "masked.parquet", input_ids=STORED, labels=labels)


@pytest.fixture
def accepts(caplog):
    """A model is accepted only if all probes ran."""

    def check(model, *sources, **settings):
        caplog.clear()
        source = pipeline(*sources, **{"seq_len": 16} | settings)
        source.check_model(model)
        assert "could not be checked" not in caplog.text
        return source

    return check


def remedy(reason, model, *sources, **settings):
    """The given settings, with the changes that the refusal asks for."""
    with pytest.raises(ConfigError, match=reason) as refusal:
        pipeline(*sources, **{"seq_len": 16} | settings).loader(model=model)
    return settings | changes_in(refusal)


def changes_in(refusal):
    sentence = re.search(r"Set (.*?)(\. |\.$|, or )", str(refusal.value))[1]
    changes = re.findall(r"(?:batch|packing)\.(\w+) to (\w+)", sentence)
    return {key: int(value) if value.isdigit() else value for key, value in changes}


@torch.no_grad()
def assert_as_alone(model, source):
    for batch in run(source):
        logits = model.eval()(**batch).logits[:, -batch["input_ids"].shape[1] :][batch.attention_mask]
        alone = [model(input_ids=torch.tensor([ids])).logits[0, -len(ids) :] for ids in segments_of(batch)]
        torch.testing.assert_close(logits, torch.cat(alone), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "opt"])
def test_sound_families_are_accepted_at_any_precision(data, accepts, family):
    model = tiny(family)
    for settings in {}, {"shape": "tight"}, {"layout": "padded", "pad_id": 0, "padding_side": "left"}:
        assert_as_alone(model, accepts(model, data, **settings))
        accepts(copy.deepcopy(model).bfloat16(), data, **settings)
    with torch.autocast("cpu", torch.bfloat16):
        accepts(model, data)


@pytest.mark.parametrize("family", ["bloom", "mpt", "mamba", "rwkv", "lfm2", "PromptTuning", "PrefixTuning"])
@pytest.mark.parametrize("shape", ["fixed", "tight"])
def test_a_model_that_mixes_packed_documents_is_refused_until_they_are_padded(data, accepts, family, shape):
    model = tuned(family, num_virtual_tokens=3) if "Tuning" in family else tiny(family)
    remedy("packed", copy.deepcopy(model).bfloat16(), data, shape=shape)
    settings = remedy("packed", model, data, shape=shape, seq_len=4, strategy="best_fit")
    assert_as_alone(model, accepts(model, data, **settings))


@pytest.mark.parametrize("shape", ["fixed", "tight"])
def test_an_encoder_that_mixes_packed_documents_is_refused(masked, accepts, shape):
    model = tiny("modernbert", "MaskedLM")
    settings = remedy("see each other", model, masked, labels="same_position", shape=shape)
    assert_as_alone(model, accepts(model, masked, **settings))


def test_chunks_have_nothing_to_leak_unless_they_are_cut_into_documents(tmp_path, accepts):
    chunks, model = writers.llmq(tmp_path / "a.bin", list(range(60))), tiny("bloom", vocab_size=2000)
    accepts(model, chunks)
    remedy("see each other", model, chunks, shape="tight")
    remedy("Remove sources.eos_id", model, {"path": chunks, "eos_id": 5})


def test_wrappers_are_seen_through_and_nothing_is_compiled(data, accepts):
    def refuse_to_compile(graph, inputs):
        raise AssertionError

    accepts(tuned("Lora", r=2, init_lora_weights=False), data)
    accepts(torch.compile(tiny_llama(), backend=refuse_to_compile), data)
    in_place = tiny_llama()
    in_place.model.compile(backend=refuse_to_compile)
    accepts(in_place, data)
    remedy("see each other", nn.DataParallel(torch.compile(tiny("bloom"), backend=refuse_to_compile)), data)


def test_a_model_that_is_given_its_answer_is_refused(data, masked, accepts):
    bert, padded = tiny("bert", "MaskedLM"), {"layout": "padded", "pad_id": 0}
    for labels in "next_token", "shifted", "same_position":
        remedy("given the answer", tiny("t5", "Seq2SeqLM"), data, labels=labels, **padded)
        accepts(bert, data, **remedy("mask nothing", bert, data, labels=labels, **padded))
    remedy("mask nothing", bert, masked, **padded)
    accepts(bert, masked, labels="same_position", **padded)


@pytest.mark.parametrize(
    ("family", "labels", "right"),
    [
        ("llama", "same_position", "next_token"),
        ("rwkv", "same_position", "next_token"),
        ("trocr", "next_token", "shifted"),
    ],
)
def test_labels_must_be_aligned_as_the_models_loss_expects(data, accepts, family, labels, right):
    model = tiny(family).eval()
    settings = remedy("label", model, data, layout="padded", pad_id=1, labels=labels)
    assert settings["labels"] == right
    (batch,) = run(accepts(model, data, **settings))
    ids = [torch.tensor(one) for one in STORED]
    logits = torch.cat([model(input_ids=one[None]).logits[0, :-1] for one in ids])
    expected = nn.functional.cross_entropy(logits, torch.cat([one[1:] for one in ids]))
    torch.testing.assert_close(model(**batch).loss, expected)


def test_other_faults_of_labels(data, accepts):
    accepts(tiny_llama(), data, labels="shifted")
    with pytest.raises(ConfigError, match="Remove batch.ignore_index"):
        accepts(tiny_llama(), data, ignore_index=0)
    classifier = tiny("llama", "SequenceClassification", pad_token_id=0)
    settings = remedy("a label for each token", classifier, data)
    accepts(classifier, data, **remedy("rows hold several documents", classifier, data, **settings))


def test_tables_that_are_too_small_are_refused(data, tmp_path, accepts):
    text = writers.jsonl(tmp_path / "a.jsonl", [{"text": "Some words."}])
    model = tiny_llama(258)
    with pytest.raises(ConfigError, match=r"258 tokens.*resize_token_embeddings\(259\)"):
        accepts(model, text, {"type": "byte"})
    model.resize_token_embeddings(259, mean_resizing=False)
    accepts(model, text, {"type": "byte"})
    with pytest.raises(ConfigError, match="the id 40"):
        accepts(tiny_llama(40), data)
    for family in "gpt2", "opt":
        model = tiny(family, max_position_embeddings=20)
        assert remedy("learned positions", model, data, seq_len={0: 16, 5: 21})["seq_len"] == 20
        accepts(model, data, seq_len=20)
    accepts(tiny_llama(max_position_embeddings=8), data)  # Rotary positions have no table.


def test_padding_on_the_left_is_refused_where_the_model_reads_it(data, accepts):
    model = tiny("rwkv")
    settings = remedy("Padding before", model, data, layout="padded", pad_id=0, padding_side="left")
    assert_as_alone(model, accepts(model, data, **settings))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Embedding(64, 8), nn.GRU(8, 64, batch_first=True), nn.BatchNorm1d(64)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        self.calls += 1
        torch.rand(1), random.random(), np.random.rand()
        return self.norm(self.mix(self.embed(tokens))[0].flatten(0, 1))


class Attending(nn.Module):
    """It takes packed batches only, and its loss always shifts."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 64)

    def forward(self, input_ids, seq_idx, labels=None):
        mask, x = (seq_idx[:, :, None] == seq_idx[:, None]).tril(), self.embed(input_ids)
        logits = nn.functional.scaled_dot_product_attention(x / 8, x / 8, x, mask)
        return logits, None if labels is None else nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


class LikeNanoGpt(Attending):
    def forward(self, idx, targets=None):
        x = self.embed(idx)
        logits = nn.functional.scaled_dot_product_attention(x / 8, x / 8, x, is_causal=True)
        return (logits[:, -1:], None) if targets is None else (logits, nn.functional.cross_entropy(logits.mT, targets))


def test_a_module_that_takes_ids_and_targets_under_names_of_its_own_is_probed(data, caplog):
    settings = remedy("learn to copy", LikeNanoGpt(), data)
    settings |= remedy("see each other", LikeNanoGpt(), data, **settings)
    pipeline(data, **settings).check_model(LikeNanoGpt())
    assert (settings["labels"], caplog.text) == ("shifted", "")


def test_plain_modules_are_probed_too(data, accepts):
    accepts(Attending(), data)
    assert remedy("a second time", Attending(), data, labels="shifted")["labels"] == "next_token"
    accepts(Recurrent(), data, **remedy("see each other", Recurrent(), data))


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(5, 5), lambda: nn.Bilinear(2, 2, 2), lambda: tiny_llama().to("meta")]
)
def test_a_probe_that_cannot_run_is_no_refusal(data, caplog, make):
    with pipeline(data).loader(model=make()) as loader:
        assert list(loader)
    assert "could not be checked" in caplog.text


@pytest.mark.parametrize("make", [tiny_llama, Recurrent, lambda: tiny("rwkv"), lambda: tiny("big_bird", "MaskedLM")])
@pytest.mark.parametrize("settings", [{}, {"layout": "padded", "pad_id": 0, "labels": "none"}])
def test_the_model_and_the_random_state_are_left_as_they_were(data, make, settings):
    def everything():
        tensors = [*model.state_dict().values(), *(one.grad for one in model.parameters()), torch.get_rng_state()]
        modules = [(type(module), module.training) for module in model.modules()]
        return [one.tolist() for one in tensors], modules, random.getstate(), np.random.get_state()[2]

    model = make().train()
    list(model.children())[-1].eval()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    before = everything()
    with suppress(ConfigError):
        pipeline(data, **settings).check_model(model)
    assert everything() == before


def test_ranks_probe_together_and_go_on_to_train(data, tmp_path):
    script = """
import pytest, raypipe, torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from tests.batch.test_check_model import pipeline, tiny, tiny_llama

torch.distributed.init_process_group("gloo")
mesh, source = init_device_mesh("cpu", (2,)), pipeline("a.parquet")
for wrap in torch.nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh):
    with pytest.raises(raypipe.ConfigError, match="see each other"):
        source.check_model(wrap(tiny("bloom")))
    model = wrap(tiny_llama())
    kinds = list(map(type, model.parameters()))
    with source.loader(model=model) as loader:
        assert list(map(type, model.parameters())) == kinds
        for batch in loader:
            batch.scale(model(**batch).loss).backward()
    gradient = next(model.parameters()).grad
    print("norm", round(float((gradient.full_tensor() if isinstance(gradient, DTensor) else gradient).norm()), 4), "")
torch.distributed.destroy_process_group()
"""
    model, (batch,) = tiny_llama(), run(pipeline(data))
    model(**batch).loss.backward()
    norms = re.findall(r"\d+\.\d+", torchrun(writers.write(tmp_path / "two.py", script), cwd=tmp_path))
    assert list(map(float, norms)) == pytest.approx([float(next(model.parameters()).grad.norm())] * 4, rel=1e-3)


@pytest.fixture
def text(tmp_path):
    return writers.jsonl(tmp_path / "a.jsonl", [{"text": "A few words."}, {"text": "And then several more of them."}])


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bloom"},
        {"model_type": "new", "text_config": {"model_type": "mamba"}},
        {"alibi": True},
        {"layer_types": ["full_attention", "conv"]},
    ],
)
def test_the_layout_must_be_given_for_a_family_that_is_known_to_leak(text, tmp_path, gpt2, config):
    gpt2.save(folder := tmp_path / "model")
    writers.write(folder / "config.json", json.dumps({"model_type": "falcon"} | config))

    def copies(source):
        return source, pickle.loads(pickle.dumps(source)), raypipe.Pipeline(**source.config.model_dump())

    for source in copies(pipeline(text, folder)):
        with pytest.raises(ConfigError, match="batch.layout must be given") as refusal:
            source.loader()
    for settings in changes_in(refusal), {"layout": "packed"}:
        assert all(map(run, copies(pipeline(text, folder, **settings))))
    with source.loader(model=tiny_llama(len(gpt2))) as loader:  # The model itself has the last word.
        assert list(loader)
    writers.write(folder / "config.json", json.dumps({"model_type": "falcon", "alibi": False}))
    assert run(pipeline(text, folder))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("name", "family"), [(ROBERTA, "roberta"), ("saved", "roberta"), (BERT, "bert")])
def test_an_encoder_gets_its_own_positions_by_default(text, tmp_path, name, family, side):
    if name == "saved":
        raypipe.load_tokenizer(ROBERTA).save(name := tmp_path / "saved")
    source = pipeline(text, name, seq_len=16, layout="padded", labels="same_position", padding_side=side)
    assert_as_alone(tiny(family, "MaskedLM", vocab_size=source.vocab_size), source)


def test_without_a_tokenizer_the_probe_finds_where_positions_start(masked, accepts):
    model = tiny("roberta", "MaskedLM")
    settings = remedy("counts positions from 2", model, masked, layout="padded", pad_id=1, labels="same_position")
    assert_as_alone(model, accepts(model, masked, **settings))


@pytest.mark.parametrize("settings", [{}, {"layout": "padded", "padding_side": "left"}])
def test_roberta_is_accepted_with_its_tokenizer(text, accepts, settings):
    model = tiny("roberta", "MaskedLM", vocab_size=50265)
    assert_as_alone(model, accepts(model, text, ROBERTA, labels="none", **settings))


def test_a_special_token_needs_an_embedding_only_if_batches_can_hold_it(text, tmp_path, accepts):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(GPT2), tiny_llama(50257)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "model")
    accepts(model, text, tmp_path / "model")
    with pytest.raises(ConfigError, match="the id 50257"):
        accepts(model, text, {"path": tmp_path / "model", "eos_token": "<image>"})


def test_prompts_go_one_at_a_time_to_a_model_that_reads_their_padding(tmp_path, accepts):
    model, prompts = tiny("rwkv"), writers.jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "b c"}])
    given = prompts, {"type": "byte"}
    model.resize_token_embeddings(259, mean_resizing=False)
    settings = remedy("Padding before", model, *given, objective="generation", global_size=2)
    assert all(batch.attention_mask.all() for batch in run(accepts(model, *given, **settings)))
