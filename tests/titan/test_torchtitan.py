"""PipelineDataLoader under torchtitan. `make test-torchtitan` runs these in an environment that has it."""

import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer, models

from raypipe import ConfigError, Pipeline
from tests import docs, writers
from tests.loader.test_commits import REPO, break_card, push
from tests.support import ROOT, numbered, pipeline, random_lengths, real_texts, steps, torchrun

pytestmark = pytest.mark.slow
pytest.importorskip("torchtitan")

from raypipe.integrations.torchtitan import PipelineDataLoader  # noqa: E402


@pytest.fixture
def data(tmp_path):
    return writers.parquet(tmp_path / "a.parquet", input_ids=numbered(n + 1 for n in random_lengths(30, 6)))


def build(source, rank=0, world_size=1, tokens=16, context=16, **settings):
    sizes = {"max_context_length": context, "num_tokens_per_microbatch": tokens}
    return PipelineDataLoader.Config(pipeline=source, **settings).build(dp_world_size=world_size, dp_rank=rank, **sizes)


@pytest.mark.parametrize(
    "settings", [{}, {"layout": "padded", "pad_id": 0, "padding_side": "left", "ignore_index": -1}]
)
def test_microbatches_hold_each_document_once_with_its_shifted_labels(data, settings):
    source, found = pipeline(data, global_size=5, **settings), []
    microbatches = [list(build(source, rank, 3, repeat=False, num_mtp_layers=1)) for rank in range(3)]
    assert [len(each) for each in microbatches] == [source.num_steps(exact=True)] * 3
    for microbatch in writers.flat(zip(*microbatches)):
        count = int((~microbatch.padding_mask).sum())
        assert microbatch.padding_mask.tolist() == [False] * count + [True] * (16 - count)
        starts = torch.where(microbatch.positions[:count] == 0)[0][1:]
        ids, labels = (values[:count].tensor_split(starts) for values in (microbatch.input, microbatch.labels))
        documents = [one.tolist() for one in ids if len(one)]
        assert [one.tolist() for one in labels if len(one)] == [[*one[1:], -100] for one in documents]
        assert microbatch.loss_token_counts.tolist() == [sum(len(one) - depth for one in documents) for depth in (1, 2)]
        found += documents
    assert found == writers.flat(steps(source).values())


def test_the_stream_ends_only_when_a_mixture_runs_out(data):
    source = pipeline({"path": data, "weight": 1, "max_passes": 2}, epoch_steps=3, global_size=2)
    assert len(list(build(source))) == len(steps(source, epochs=20)) > 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mixture_may_gain_a_source_when_it_resumes_from_a_checkpoint(data, tmp_path):
    other = writers.parquet(tmp_path / "b.parquet", input_ids=numbered([5] * 9, first=1000))
    sources = [{"path": path, "weight": 1} for path in (data, other)]
    before = build(pipeline(sources[:1], epoch_steps=9, global_size=2))
    next(iter(before))
    dcp.save({"dataloader": before}, checkpoint_id=tmp_path / "saved")
    after = build(pipeline(sources, epoch_steps=9, global_size=2), allow_source_changes=True)
    dcp.load({"dataloader": after}, checkpoint_id=tmp_path / "saved")
    assert after.loader.step == 1
    assert next(iter(after)).input.max() >= 1000


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_push_that_cannot_be_read_stops_a_new_run_and_no_resume(hub, tmp_path):
    push(hub, 100)
    microbatches = iter(before := build(pipeline(REPO, global_size=2)))
    next(microbatches)
    dcp.save({"dataloader": before}, checkpoint_id=tmp_path)
    break_card(hub)
    with pytest.raises(ConfigError, match="config"):
        next(iter(build(pipeline(REPO, global_size=2))))
    after = build(pipeline(REPO, global_size=2))
    dcp.load({"dataloader": after}, checkpoint_id=tmp_path)
    assert next(iter(after)).input.tolist() == next(microbatches).input.tolist()


def test_a_separate_pipeline_validates_at_the_commit_that_training_resumed_at(hub):
    def start():
        sizes = {"max_context_length": 16, "num_tokens_per_microbatch": 16, "dp_world_size": 1, "dp_rank": 0}
        training, other = (pipeline({"path": REPO, "holdout": 4}, global_size=2) for _ in range(2))
        trained = PipelineDataLoader.Config(pipeline=training).build(dp_ranks=[0], **sizes)
        return trained, build(other.validation(), repeat=False)

    push(hub, 100)
    trained, validator = start()
    state, expected = trained.state_dict(), [microbatch.input.tolist() for microbatch in validator]
    push(hub, 500)
    trained, validator = start()
    trained.load_state_dict(state)
    assert [microbatch.input.tolist() for microbatch in validator] == expected


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"context": 4}, "Lower seq_len"),
        ({}, {"tokens": 12}, "a multiple of 8"),
        ({}, {"max_num_documents": 1}, "max_num_documents is 1"),
        ({"labels": "none"}, {}, "Remove batch.labels"),
        ({"global_size": {0: 2, 5: 4}}, {}, "Remove the schedule"),
    ],
)
def test_what_torchtitan_cannot_take_is_refused(data, settings, options, message):
    with pytest.raises(ConfigError, match=message):
        list(build(pipeline(data, **settings), repeat=False, **options))


@pytest.fixture
def job(tmp_path):
    writers.parquet(tmp_path / "data/a.parquet", text=[text[:50] for text in dict.fromkeys(real_texts(60))])
    writers.write(tmp_path / "pipeline.yaml", docs.CONFIG.replace("data/", "{path: data/, holdout: 8}"))
    writers.write(tmp_path / "tokenizer/tokenizer.json", Tokenizer(models.BPE({"a": 0}, [])).to_str())
    return tmp_path


def train(job, output, ranks, recipe="debug_model"):
    """Gives the loss and the gradient's norm of each step, and the last validation loss."""
    options = "--module", "tests.titan.recipes", "--config", recipe, "--output-dir", output
    log = re.sub(r"\x1b\[[\d;]*m", "", torchrun(ROOT / "tests/titan/on_cpus.py", *options, ranks=ranks, cwd=job))
    found = re.findall(r"step: +(\d+) +loss: +(\S+) +grad_norm: +(\S+)", log)
    held_out = re.findall(r"validate step: +5 +loss: +(\S+)", log)
    return {int(step): (float(loss), float(norm)) for step, loss, norm in found}, float(held_out[-1])


def test_its_entry_point_trains_saves_and_resumes_on_another_number_of_ranks_with_the_same_losses(job):
    assert Pipeline.from_yaml(job / "pipeline.yaml").num_steps(exact=True) == 4  # So the resumed run crosses an epoch.
    whole, held_out = train(job, "two", ranks=2)
    assert list(whole) == [1, 2, 3, 4, 5]
    assert whole[5][0] < whole[1][0] - 1
    assert held_out < whole[1][0] - 1
    shutil.copytree(job / "two/checkpoint/step-2", job / "one/checkpoint/step-2")
    resumed, _ = train(job, "one", ranks=1)
    assert resumed == {step: pytest.approx(whole[step], rel=1e-4) for step in (3, 4, 5)}


def test_a_step_of_another_size_than_the_pipelines_is_refused_before_it_is_trained_on(job):
    with pytest.raises(AssertionError, match="ConfigError: .* Set training.num_tokens_per_train_step to 1024"):
        train(job, "one", ranks=1, recipe="with_other_steps")
