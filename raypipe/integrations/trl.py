"""TRL's trainers and their losses, fed by a pipeline."""

import copy
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from raypipe.batch.batch import Batch
from raypipe.errors import ConfigError
from raypipe.integrations.checks import EvalPipelines, list_pipelines, refuse_broken, require, require_next_token
from raypipe.pipeline import Pipeline
from raypipe.stages.metadata import Metadata
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.kinds import load_tokenizer

require("raypipe.integrations.trl", "trl")

from accelerate.utils import gather_object  # type: ignore[import-untyped]
from datasets import Dataset
from transformers import AutoTokenizer, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from raypipe.integrations.transformers import PipelineTrainer

__all__ = ["PipelineDPOTrainer", "PipelineSFTTrainer"]

_SET_ELSEWHERE = {
    "chat_template_path": "tokenizer.chat_template",
    "dataset_text_field": "sources.text",
    "eos_token": "tokenizer.eos_token",
    "truncation_mode": "packing.overlong",
}
"""TRL's arguments that change an example's tokens, and the pipeline's settings that take their place."""


class WithoutDatasets(Trainer):
    """Stands between `PipelineTrainer` and one of TRL's trainers, and keeps that from preparing data of its own."""

    pipeline: Pipeline
    eval_pipeline: EvalPipelines
    _metrics: dict[str, dict[str, list[float]]]

    def __init__(self, train_dataset: Any = None, **options: Any) -> None:
        # TRL insists on a data set. If its first record is a chat, it also makes generation stop at a turn's end.
        pipeline, settings = self.pipeline, self.pipeline.config.tokenizer
        if isinstance(opened := pipeline._attempt(lambda: pipeline._plan()[0]), Metadata):
            tokenizer, is_chat = opened.tokenizer, bool(opened.chat)
            pipeline._attempt(self._check_pairs)  # TRL may take minutes to load the model.
        else:  # Only a resume can go on. The records are unknown until then, so the tokenizer stands in for them.
            tokenizer = load_tokenizer(settings) if settings else None
            is_chat = bool(tokenizer and tokenizer.chat_template)
        record = {"messages": [{"role": "user", "content": ""}]} if is_chat else {"text": ""}
        self._placeholder = Dataset.from_list([record])
        if options.get("processing_class") is None and isinstance(tokenizer, HuggingFaceTokenizer):
            # TRL would load the model's tokenizer and save it with the result, though another may have made the ids.
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save(folder)
                options["processing_class"] = AutoTokenizer.from_pretrained(folder)
        super().__init__(train_dataset=self._placeholder, **options)
        self.train_dataset = train_dataset
        self.current_gradient_accumulation_steps = 1  # TRL reads it in evaluation too, which may come before training.

    def _check_pairs(self) -> None:
        has_pairs = {one.has_pairs for one in list_pipelines(self.pipeline, self.eval_pipeline)}
        is_dpo = isinstance(self, DPOTrainer)
        rules = {
            "The pipeline holds preference pairs. Use PipelineDPOTrainer.": not is_dpo and True in has_pairs,
            "DPO needs preference pairs, whose records have `chosen` and `rejected`. For other records, use "
            "PipelineSFTTrainer.": is_dpo and False in has_pairs,
        }
        refuse_broken(rules)

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        if not (dataset is self._placeholder or isinstance(dataset, Pipeline)):
            raise ConfigError(f"{type(self).__name__} takes no data sets. To evaluate, pass an eval_pipeline.")
        return dataset

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._prepare_dataset(test_dataset))

    @contextmanager
    def _measuring(self, batch: Batch) -> Iterator[None]:
        """Inside, TRL's metrics leave out filler, and allow for ranks that have different numbers of examples."""

        def gather(values: torch.Tensor) -> torch.Tensor:
            own = values.detach().flatten().cpu()
            return torch.cat(gather_object([own[:0] if batch.is_filler else own]))

        metrics, usual = self._metrics, self.accelerator.gather
        if all(gather_object([batch.is_filler])):
            self._metrics = defaultdict(lambda: defaultdict(list))
        self.accelerator.gather = gather
        try:
            yield
        finally:
            self._metrics, self.accelerator.gather = metrics, usual


class PipelineSFTTrainer(PipelineTrainer, WithoutDatasets, SFTTrainer):
    """TRL's `SFTTrainer`, with `PipelineTrainer`'s arguments in place of its data sets."""

    def __init__(
        self,
        model: Any,
        args: TrainingArguments | None = None,
        *,
        pipeline: Pipeline,
        eval_pipeline: EvalPipelines = None,
        **options: Any,
    ) -> None:
        args = copy.copy(args or SFTConfig())
        pipelines = list_pipelines(pipeline, eval_pipeline)
        require_next_token("SFTTrainer", pipelines, ("next_token", "shifted"))
        on_all = {source.train_on == "all" for one in pipelines for source in one.config.sources}
        completion_only = getattr(args, "completion_only_loss", None)
        rules = {
            "The pipeline makes the examples. Remove formatting_func, and set sources.transform.": (
                options.get("formatting_func")
            ),
            "assistant_only_loss and completion_only_loss contradict `train_on: all`. Remove them, or that.": (
                True in on_all and (completion_only or getattr(args, "assistant_only_loss", False))
            ),
            "The pipeline decides which tokens carry loss. Remove completion_only_loss, and set `train_on: all`.": (
                False in on_all and completion_only is False
            ),
        }
        refuse_broken(rules | _data_rules(args, SFTConfig, pipeline))
        if isinstance(args, SFTConfig):  # The pipeline does all of these as its own settings say.
            vars(args).update(assistant_only_loss=False, packing=False, padding_free=False, dataset_kwargs=None)
        super().__init__(model, args, pipeline=pipeline, eval_pipeline=eval_pipeline, **options)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns TRL's loss for a batch, weighed so that a step gives the mean over all its targets."""
        with self._measuring(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _check_data(self) -> None:
        self._check_pairs()
        super()._check_data()


class PipelineDPOTrainer(PipelineTrainer, WithoutDatasets, DPOTrainer):
    """TRL's `DPOTrainer`, with `PipelineTrainer`'s arguments in place of its data sets."""

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: Any,
        ref_model: torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        *,
        pipeline: Pipeline,
        eval_pipeline: EvalPipelines = None,
        **options: Any,
    ) -> None:
        args, pipelines = args or DPOConfig(), list_pipelines(pipeline, eval_pipeline)
        require_next_token("DPOTrainer", pipelines, ("next_token",))
        rules = {
            f"args should be a DPOConfig, not a {type(args).__name__}.": not isinstance(args, DPOConfig),
            "A pipeline has no place for the reference's results. Remove precompute_ref_log_probs.": (
                getattr(args, "precompute_ref_log_probs", False)
            ),
        }
        refuse_broken(rules | _data_rules(args, DPOConfig, pipeline))
        super().__init__(model, args, ref_model=ref_model, pipeline=pipeline, eval_pipeline=eval_pipeline, **options)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns TRL's loss for a batch of pairs, weighed so that a step gives the mean over all its pairs."""
        with self._measuring(inputs):
            given = DPOTrainer.compute_loss(self, model, _side_rows(inputs), return_outputs)
        loss = inputs.scale(given[0] if return_outputs else given, per="example")
        return (loss, given[1]) if return_outputs else loss

    def _check_data(self) -> None:
        self._check_pairs()
        super()._check_data()


def _data_rules(args: TrainingArguments, defaults: type, pipeline: Pipeline) -> dict[str, object]:
    """Gives the rules against TRL's arguments that would have made other examples, or are untested."""

    def is_set(name: str) -> bool:
        usual = getattr(defaults, name, None)
        return getattr(args, name, usual) != usual

    rules: dict[str, object] = {
        f"The pipeline makes the examples. Remove {name}, and set {setting}.": is_set(name)
        for name, setting in _SET_ELSEWHERE.items()
    }
    rules["TRL's trainers have not been tested with DeepSpeed. Remove it, or use PipelineTrainer."] = (
        args.deepspeed_plugin
    )
    seq_len, max_length = max(pipeline.config.packing.lengths), getattr(args, "max_length", None)
    message = f"max_length is {max_length}, but the pipeline's packing.seq_len of {seq_len} decides. Remove max_length."
    return rules | {message: is_set("max_length") and max_length not in (None, seq_len)}


def _side_rows(batch: Batch) -> dict[str, torch.Tensor]:
    """Gives TRL's form of pairs: a padded row for each chosen side, and then one for each rejected side."""
    is_real = batch.attention_mask
    columns = {"input_ids": batch["input_ids"], "attention_mask": is_real}
    columns["completion_mask"] = batch["labels"] != batch.ignore_index
    if batch.is_filler:  # A pair of no weight stands in, since this rank must run the model as the others do.
        return {key: batch["input_ids"].new_ones(2, 2) for key in columns}
    order, lengths = batch.pairs.T.flatten().tolist(), batch.lengths.tolist()
    sides = {key: values[is_real].long().split(lengths) for key, values in columns.items()}
    return {key: pad_sequence([each[place] for place in order], batch_first=True) for key, each in sides.items()}
