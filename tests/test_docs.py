"""The reference's examples that need a model or a tokenizer."""

import numpy as np
import pytest
import torch

import raypipe
from tests import docs, writers
from tests.integrations.old_recipe import OLD_RECIPE
from tests.support import tiny_llama, torchrun

pytestmark = pytest.mark.model

PAGES = ["python", "order", "selection", "tokenizers", "finetuning", "sources"]
(TORCHRUN,) = docs.examples("recipes", "torchrun")
TRAINER, OWN_LOSS, METRICS = docs.examples("trainers", "transformers' Trainer")
OTHER_RECIPES = docs.examples("recipes", "Shifted labels", "Flex attention", "torch.distributed.checkpoint")


@pytest.fixture(autouse=True)
def example_folder(tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_and_their_own_assertions_hold(page):
    sources = docs.examples(page)
    assert "assert" in "".join(sources)
    docs.run_examples(sources, docs.given_names())


def test_the_examples_of_the_objectives_run():
    names = docs.run_examples(docs.examples("objectives"), docs.given_names(49152))
    assert all(next(names[model].parameters()).grad.any() for model in ("encoder", "classifier", "embedder"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_shifted_flex_and_checkpoint_recipes():
    names = docs.run_examples(OTHER_RECIPES, docs.given_names())
    batch, x = names["batch"], names["q"].transpose(0, 1).flatten(1, 2)
    parts = x.split(batch["cu_seq_lens_q"].diff().tolist(), dim=1)
    alone = [torch.nn.functional.scaled_dot_product_attention(part, part, part, is_causal=True) for part in parts]
    torch.testing.assert_close(names["attended"].transpose(0, 1).flatten(1, 2), torch.cat(alone, dim=1))
    assert not torch.equal(weights(names["model"]), weights(tiny_llama(259)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_trainer_recipes_train_evaluate_and_save(tmp_path):
    names = docs.run_examples([TRAINER], docs.given_names())
    assert [entry["step"] for entry in names["trainer"].state.log_history if "eval_loss" in entry] == [2, 4]
    assert (tmp_path / "out/checkpoint-4/loader.json").exists()
    before = weights(names["model"])
    assert not torch.equal(before, weights(tiny_llama(259)))
    after = weights(docs.run_examples([OWN_LOSS], names)["model"])
    assert after.isfinite().all()
    assert not torch.equal(after, before)
    assert 0 < docs.run_examples([METRICS], names)["metrics"]["eval_accuracy"] < 1


def test_two_ranks_under_torchrun_train_as_one_does(tmp_path):
    script = """
import torch
from tests import docs
from tests.test_docs import OLD_RECIPE, TORCHRUN, weights
from accelerate import PartialState
PartialState(cpu=True)
trained = docs.run_examples([OLD_RECIPE.replace("report_to=[]", "report_to=[], use_cpu=True")], docs.given_names())
plain = docs.run_examples([TORCHRUN.replace("torch.distributed.init_process_group", "str")], docs.given_names())
if plain["loader"].rank == 0:
    torch.save([weights(plain["model"]), weights(trained["model"]), plain["loader"].world_size], "two.pt")
"""
    torchrun(writers.write(tmp_path / "two.py", script), cwd=tmp_path)
    by_hand, by_trainer, world_size = torch.load(tmp_path / "two.pt")
    one_epoch = docs.examples("python")[0].replace("loader.epoch < 2", "loader.epoch < 1")
    assert world_size == 2
    torch.testing.assert_close(by_hand, weights(docs.run_examples([one_epoch], docs.given_names())["model"]))
    for source in OLD_RECIPE, OLD_RECIPE.replace(".train()", ".train('out/checkpoint-2')"):
        names = docs.run_examples([source], docs.given_names())
        torch.testing.assert_close(weights(names["model"]), by_trainer)
        assert names["loader"].step == 4


class Weighted(raypipe.Sampler):
    """Each sample as often as its whole-number weight, shuffled."""

    def __init__(self, weights, seed):
        self.size, self.pool = len(weights), np.repeat(np.arange(len(weights)), weights)
        self.shuffle = raypipe.RandomSampler(len(self.pool), seed)

    def __len__(self):
        return self.size

    def indices(self, epoch):
        return self.pool[self.shuffle.indices(epoch)]


class Stratified(raypipe.Sampler):
    """Classes take turns, until the smallest runs out."""

    def __init__(self, classes, seed):
        self.classes, self.shuffle = np.asarray(classes), raypipe.RandomSampler(len(classes), seed)

    def __len__(self):
        return len(self.classes)

    def indices(self, epoch):
        order = np.array(self.shuffle.indices(epoch))
        queues = [order[self.classes[order] == name] for name in np.unique(self.classes)]
        return [index for turn in zip(*queues) for index in turn]


def first_records(sampler):
    ordered = raypipe.Pipeline(
        sources="data/",
        tokenizer={"type": "byte"},
        order={"sampler": sampler},
        packing={"seq_len": 256, "strategy": "none", "overlong": "truncate"},
        batch={"global_size": 6},
    )
    with ordered.loader() as loader:
        return [segment.record for segment in next(iter(loader)).segments()]


def test_the_curriculum_and_other_samplers_decide_the_first_records():
    names = docs.run_examples(docs.examples("order", "Your own sampler"), {"raypipe": raypipe})
    numbers = np.arange(raypipe.Pipeline.from_yaml("pipeline.yaml").num_samples)
    assert first_records(names["Curriculum"](difficulty=numbers % 2)) == [0, 2, 4, 6, 8, 10]
    assert sorted(first_records(Weighted(weights=np.where(numbers < 2, 3, 0), seed=1))) == [0, 0, 0, 1, 1, 1]
    assert [record % 3 for record in first_records(Stratified(classes=numbers % 3, seed=1))] == [0, 1, 2, 0, 1, 2]


def test_the_filtered_source_has_nested_subsets_a_holdout_and_can_be_streamed():
    make = docs.run_examples(docs.examples("selection", "A quality filter"), {})["make"]
    tenth, half = (set(make(fraction=share).texts()) for share in (0.1, 0.5))
    assert tenth < half
    pipeline = make(holdout=20)
    assert pipeline.validation().num_samples == 20
    assert len([*pipeline.texts(), *pipeline.validation().texts()]) == pipeline.num_samples
    streamed = make(path="shards/", stream=True)
    with streamed.loader() as loader:
        assert next(loader).step == 0
    assert streamed.num_samples is None
