"""PipelineDataModule under Lightning's own Trainer."""

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from raypipe import ConfigError, StateError
from raypipe.integrations.lightning import PipelineDataModule
from tests import docs, writers
from tests.integrations import runs
from tests.integrations.modules import SaveAlways, Tuned, accumulating, assert_same_steps, fit, plain_loop, trainer
from tests.objectives.cases import tiny
from tests.support import BERT, pipeline, real_texts, run, tiny_llama

pytestmark = pytest.mark.model


@pytest.fixture
def data(tmp_path):
    return runs.corpus(tmp_path / "a.parquet", 32)


@pytest.mark.parametrize(
    ("micro_size", "settings"),
    [
        (None, {"max_epochs": 2}),
        (2, {"max_epochs": 2, "validates": True}),
        (2, {"max_steps": 8}),
        (None, {"max_steps": 8, "max_epochs": 2, "validates": True, "val_check_interval": 2}),
        (2, {"max_epochs": 2, "validates": True, "val_check_interval": 3}),
        (2, {"max_steps": 8, "limit_train_batches": 6}),
    ],
)
def test_a_run_resumes_from_any_moment_with_a_plain_loops_steps_and_gradients(data, tmp_path, micro_size, settings):
    source, saver = accumulating(data, micro_size), SaveAlways(tmp_path)
    gradients, _ = plain_loop(source, epochs=2)
    assert len(gradients) == 8
    assert_same_steps(fit(source, callbacks=[saver], **settings).noted, gradients)
    for checkpoint, done in saver.saved.items():
        if done <= 5:
            assert_same_steps(fit(source, checkpoint, **settings).noted, gradients, done, checkpoint.name)


@pytest.mark.parametrize("length", [{"max_epochs": 2}, {"max_steps": 8}])
@pytest.mark.parametrize("stop", [3, 4])
def test_a_finished_run_goes_on_from_lightnings_default_checkpoint(data, tmp_path, stop, length):
    source, saver = accumulating(data), ModelCheckpoint(tmp_path)
    fit(source, max_steps=stop, callbacks=[saver], enable_checkpointing=True)
    assert_same_steps(fit(source, saver.best_model_path, **length).noted, plain_loop(source, 2)[0], stop)


@pytest.mark.parametrize("failing", [3, 7])
def test_a_step_that_an_error_cut_short_is_trained_again(data, tmp_path, failing):
    class Failing(Tuned):
        def training_step(self, batch, number):
            return super().training_step(batch, number) + 0 / (number - failing)

    source, saver = accumulating(data), SaveAlways(tmp_path)
    with pytest.raises(ZeroDivisionError):
        fit(source, kind=Failing, max_epochs=2, callbacks=[saver])
    resumed = fit(source, list(saver.saved)[-1], max_epochs=2)
    assert_same_steps(resumed.noted, plain_loop(source, 2)[0], failing // 2)


def test_a_module_may_ask_for_the_number_of_steps_before_lightning_restores_its_loops(data, tmp_path):
    class Asking(Tuned):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 8
            return super().configure_optimizers()

    source, saver = accumulating(data), SaveAlways(tmp_path)
    fit(source, max_steps=3, callbacks=[saver])
    resumed = fit(source, tmp_path / "4.ckpt", kind=Asking, max_steps=8, max_epochs=2)
    assert_same_steps(resumed.noted, plain_loop(source, 2)[0], 2)


def test_a_trainer_that_fits_again_goes_on_and_a_new_one_starts_afresh(data):
    source, module, first = accumulating(data), Tuned(), trainer(max_steps=2)
    datamodule = PipelineDataModule(source)
    first.fit(module, datamodule=datamodule)
    first.fit_loop.epoch_loop.max_steps = 6
    first.fit(module, datamodule=datamodule)
    trainer(max_steps=2).fit(module, datamodule=datamodule)
    by_hand = PipelineDataModule(source)
    by_hand.load_state_dict(datamodule.state_dict())
    trainer(max_steps=1).fit(module, datamodule=by_hand)
    assert [step for _, step, _ in module.noted] == [0, 1, 2, 3, 4, 5, 0, 1, 2]


def test_steps_may_grow_if_their_batches_grow_with_them(data):
    source = pipeline(data, seq_len=16, global_size={0: 2, 2: 4}, micro_size={0: 1, 2: 2}, shape="static")
    assert_same_steps(fit(source, max_epochs=1).noted, plain_loop(source, 1)[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_search_for_the_learning_rate_uses_up_no_data(data, tmp_path):
    source, module, tuned = accumulating(data), Tuned(), trainer(max_epochs=1, default_root_dir=tmp_path)
    datamodule = PipelineDataModule(source)
    Tuner(tuned).lr_find(module, datamodule=datamodule, num_training=3, update_attr=False)
    module.noted, module.pending = [], set()
    tuned.fit(module, datamodule=datamodule)
    assert_same_steps(module.noted, plain_loop(source, 1)[0])


def test_each_validation_covers_all_held_out_targets_also_after_the_sanity_check(data):
    source = accumulating(data, 1)
    module = fit(source, validates=True, max_epochs=2, num_sanity_val_steps=1, precision="64-true")
    assert module.validated[-1] == pytest.approx(runs.held_out_loss(module.model, source.validation()))
    assert_same_steps(module.noted, plain_loop(source, 2)[0])
    both = PipelineDataModule(source, {"held": source.validation(), "again": source.validation()})
    trainer().validate(module, datamodule=both, verbose=False)
    assert module.validated[-1] == pytest.approx(module.validated[-2])


@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_trainer_that_fitted_can_validate_a_checkpoint_and_fit_on(data, tmp_path, is_resumed):
    source, module, used = accumulating(data), Tuned(), trainer(max_steps=3, inference_mode=False)
    datamodule = PipelineDataModule(source, source.validation(), check_model=False)
    fit(source, max_steps=1, callbacks=[saver := SaveAlways(tmp_path / "first")])
    used.fit(module, datamodule=datamodule, ckpt_path=list(saver.saved)[-1] if is_resumed else None)
    used.save_checkpoint(tmp_path / "last.ckpt")
    used.validate(module, datamodule=datamodule, ckpt_path=tmp_path / "last.ckpt", verbose=False)
    assert module.validated[-1] == pytest.approx(runs.held_out_loss(module.model, source.validation()))
    used.fit_loop.epoch_loop.max_steps = 6
    used.fit(module, datamodule=datamodule)
    assert [one[:2] for one in module.noted] == [(step, step) for step in range(is_resumed, 6)]


def test_a_mixture_that_runs_out_ends_the_run(data):
    source = pipeline({"path": data, "weight": 1, "max_passes": 1}, epoch_steps=3, seq_len=16, micro_size=2)
    assert_same_steps(fit(source, max_steps=100).noted, plain_loop(source, 50)[0])


def test_weights_that_were_set_ahead_of_training_hold_after_a_resume(data, tmp_path):
    class Reweighing(Tuned):
        def training_step(self, batch, number):
            if batch.step == 1:
                self.trainer.datamodule.loader.set_weights({"a": 0})
            return super().training_step(batch, number)

    paths = {"a": data, "b": runs.corpus(tmp_path / "b.parquet", 9)}
    source = pipeline([{"path": path, "name": name, "weight": 1} for name, path in paths.items()], epoch_steps=9)
    gradients = [one[-1] for one in fit(source, kind=Reweighing, max_steps=5, callbacks=[SaveAlways(tmp_path)]).noted]
    assert not torch.allclose(gradients[-1], plain_loop(source, 1)[0][4], atol=1e-3)
    assert_same_steps(fit(source, tmp_path / "2.ckpt", max_steps=5).noted, gradients, 2)


def test_manual_optimization_follows_a_schedule_that_accumulation_cannot(data, tmp_path):
    class Manual(Tuned):
        automatic_optimization = False

        def training_step(self, batch, number):
            self.manual_backward(super().training_step(batch, number))
            if batch.ends_step:
                self.optimizers().step()
                self.optimizers().zero_grad()

    source, saver = runs.uneven(data), SaveAlways(tmp_path)
    with pytest.raises(ConfigError, match="1 or 3 in a step"):
        fit(source, max_epochs=2)
    gradients, _ = plain_loop(source, 2)
    assert_same_steps(fit(source, kind=Manual, max_epochs=2, callbacks=[saver]).noted, gradients)
    assert_same_steps(fit(source, tmp_path / "4.ckpt", kind=Manual, max_epochs=2).noted, gradients, 2)
    for cut, message in (accumulating(data), "multiple of 2"), (source, "Remove limit_train_batches"):
        with pytest.raises(ConfigError, match=message):
            fit(cut, kind=Manual, max_epochs=2, limit_train_batches=3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accumulate_grad_batches": 3}, "2 batches in a step"),
        ({"limit_train_batches": 3}, "multiple of 2"),
        ({"overfit_batches": 2}, "Remove overfit_batches"),
        ({"callbacks": [GradientAccumulationScheduler({0: 2})]}, "Remove GradientAccumulationScheduler"),
    ],
)
def test_settings_that_would_cut_steps_elsewhere_are_refused(data, settings, message):
    with pytest.raises(ConfigError, match=message):
        fit(accumulating(data), max_steps=1, **settings)


def test_a_bare_loader_is_refused_by_fit_but_may_be_validated_on_once(data):
    source, module = accumulating(data), Tuned()
    with source.loader() as loader, pytest.raises(ConfigError, match="PipelineDataModule"):
        trainer(max_steps=1).fit(module, loader)
    assert module.noted == []
    with source.validation().loader() as loader:
        trainer().validate(module, loader, verbose=False)
    assert module.validated == [pytest.approx(runs.held_out_loss(module.model, source.validation()))]


def test_a_checkpoint_without_the_loaders_state_is_refused(data, tmp_path):
    source, other = accumulating(data), trainer(max_steps=1)
    other.fit(Tuned(), iter(run(source)))
    other.save_checkpoint(tmp_path / "other.ckpt")
    with pytest.raises(StateError, match="place in the data is unknown"):
        fit(source, tmp_path / "other.ckpt", max_steps=2)


def test_the_model_is_checked_unless_the_user_says_not_to(data):
    source, module = accumulating(data), Tuned()
    module.model.register_forward_pre_hook(lambda _, args, named: (args, named | {"use_cache": True}), with_kwargs=True)
    with pytest.raises(ConfigError, match="see each other"):
        trainer(max_steps=1).fit(module, datamodule=PipelineDataModule(source))
    trainer(max_steps=1).fit(module, datamodule=PipelineDataModule(source, check_model=False))
    assert len(module.noted) == 1


def test_a_model_that_is_not_checked_still_gets_the_masks_that_its_attention_needs(tmp_path):
    class Masked(Tuned):
        def validation_step(self, batch, number):
            self.held_out.update(self.model(**batch).loss)

    path, module = writers.jsonl(tmp_path / "a.jsonl", [{"text": text[:200]} for text in real_texts(8)]), Masked()
    module.model = tiny("modernbert", "ForMaskedLM", 30522, attn_implementation="eager")
    for layout in "packed", "padded":
        source = pipeline(path, BERT, objective="masked", seq_len=40, global_size=32, layout=layout)
        trainer().validate(module, datamodule=PipelineDataModule(source, source, check_model=False), verbose=False)
    assert module.validated[0] == pytest.approx(module.validated[1], rel=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_manuals_example_trains_and_validates(tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = docs.run_examples(docs.examples("trainers", "Lightning"), docs.given_names())
    held_out = runs.held_out_loss(names["model"].cpu(), names["pipeline"].validation())
    assert names["trainer"].callback_metrics["val_loss"].item() == pytest.approx(held_out, rel=1e-4)
    assert held_out < runs.held_out_loss(tiny_llama(259), names["pipeline"].validation())
