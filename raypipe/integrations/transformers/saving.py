"""Saving a pipeline's tokenizer beside a model, so that inference uses the ids and the template of training."""

from pathlib import Path

from raypipe.pipeline import Pipeline
from raypipe.tokenize.huggingface import HuggingFaceTokenizer


def save_tokenizer(pipeline: Pipeline, folder: Path, has_own: bool) -> None:
    """With `has_own`, Trainer has saved a tokenizer already, which only gets the template of the training chats."""
    tokenizer = pipeline.tokenizer
    if tokenizer is None or (has_own and not pipeline._plan()[0].chat):
        return
    if not has_own:
        tokenizer.save(folder)
    if isinstance(tokenizer, HuggingFaceTokenizer):
        # transformers prefers these files to the templates in a config, so older ones must not stay.
        templates = {"chat_template.jinja": tokenizer.chat_template}
        for name, template in (
            templates | {"additional_chat_templates/tool_use.jinja": tokenizer.tool_template}
        ).items():
            (folder / name).unlink(missing_ok=True)
            if template:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(template, "utf-8")
