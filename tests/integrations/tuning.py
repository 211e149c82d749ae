"""Small runs of TRL's trainers, from a pipeline and from TRL's own data path."""

import json
from functools import cache
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from raypipe.integrations.trl import PipelineDPOTrainer, PipelineSFTTrainer
from tests import writers
from tests.support import pipeline, tiny_llama

TEMPLATE = (
    "{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
KINDS = {"sft": (SFTConfig, SFTTrainer, PipelineSFTTrainer), "dpo": (DPOConfig, DPOTrainer, PipelineDPOTrainer)}


def lay_out(folder):
    """Writes a model with its tokenizer, and for each kind of trainer 11 records to train on and 5 to evaluate on."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|user|>", "<|assistant|>", "<|end|>", "<|eos|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", pad_token="<|eos|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder / "model")
    tiny_llama(260, num_hidden_layers=1, bos_token_id=None, eos_token_id=259).save_pretrained(folder / "model")
    for name, numbers in ("train", range(11)), ("eval", range(11, 16)):
        turns = [
            [[{"role": role, "content": text}] for role, text in zip(("user", "assistant", "assistant"), texts)]
            for texts in ((f"{n} squared?", f"{n * n}{'!' * (n % 5)}", f"{n + 1} or so") for n in numbers)
        ]
        writers.jsonl(folder / f"sft/{name}.jsonl", [dict(zip(("prompt", "completion"), one)) for one in turns])
        writers.jsonl(folder / f"dpo/{name}.jsonl", [dict(zip(("prompt", "chosen", "rejected"), one)) for one in turns])
    return folder


def source(folder, kind, name="train", **settings):
    """By default a step has four examples, in their stored order."""
    usual = {"sampler": "sequential", "layout": "padded", "seq_len": 64, "global_size": 4}
    return pipeline(str(folder / f"{kind}/{name}.jsonl"), str(folder / "model"), **usual | settings)


def arguments(kind, output, **settings):
    usual = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    usual |= {"learning_rate": 0.01, "num_train_epochs": 2, "eval_strategy": "epoch", "save_steps": 2}
    return KINDS[kind][0](str(output), **usual | settings)


def lora():
    return LoraConfig(task_type="CAUSAL_LM", r=2)


def ours(folder, kind, output, peft_config=None, settings=None, **batch):
    pipelines = {"pipeline": source(folder, kind, **batch), "eval_pipeline": source(folder, kind, "eval", **batch)}
    args = arguments(kind, output, **settings or {})
    return KINDS[kind][2](str(folder / "model"), args=args, peft_config=peft_config, **pipelines)


def theirs(folder, kind, output, peft_config=None, **settings):
    """TRL tokenizes and collates the records itself. It evaluates on them in one batch, which gives their true mean."""
    train, held = (
        Dataset.from_list(list(map(json.loads, Path(folder, kind, f"{name}.jsonl").read_text().splitlines())))
        for name in ("train", "eval")
    )
    settings = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 8, "save_strategy": "no"} | settings
    args = arguments(kind, output, train_sampling_strategy="sequential", **settings)
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    options = {"train_dataset": train, "eval_dataset": held, "processing_class": tokenizer, "peft_config": peft_config}
    return KINDS[kind][1](str(folder / "model"), args=args, **options)


def history(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.state.log_history


@cache
def expected(folder, kind, has_lora=False):
    return history(theirs(folder, kind, folder / "theirs", lora() if has_lora else None))


def assert_same_log(found, expected, keys=("loss", "grad_norm", "learning_rate", "eval_loss")):
    for key in keys:
        ours, theirs = ([entry[key] for entry in log if key in entry] for log in (found, expected))
        assert theirs, key
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5, msg=f"{key}: {ours} and {theirs}")
