"""The usual loss of the contrastive objective, with in-batch negatives."""

import torch
from torch.nn.functional import cross_entropy, normalize, pad

from raypipe.batch.batch import Batch
from raypipe.batch.probe import is_sentence_model
from raypipe.errors import ConfigError
from raypipe.objectives.contrastive import COLUMN, EXAMPLE


def contrastive_loss(model: torch.nn.Module, batch: Batch, temperature: float = 0.05) -> torch.Tensor:
    """Runs an embedding model on a batch of the objective `contrastive`, and returns the loss with in-batch negatives.

    Each text of the first column must pick its own text of the second column from all texts of the later columns. If
    the second column holds lists, the right text is the first of its list. The rest of that list does not count as
    wrong, and nor do texts that `batch.text_ids` shows to be right answers too. Give the result to `batch.scale`.
    """
    if batch._spec.objective.model != "embedder":
        raise ConfigError("contrastive_loss needs the batches of `objective: contrastive`.")
    embeddings, count, ids = normalize(_embed(model, batch).float()), batch.num_examples, batch.text_ids
    if batch.is_filler:
        return embeddings.sum() * 0
    examples, stop = batch._objective_column(EXAMPLE), int((batch._objective_column(COLUMN) < 2).sum())
    owners = batch._on_device(examples[:count].searchsorted(examples[count:stop]))
    targets = batch._on_device(examples[count:stop].searchsorted(examples[:count]))
    is_answer = (ids[:count, None] == ids[owners]).float() @ (ids[count:stop, None] == ids[count:]).float() > 0
    is_right = (is_answer | (ids[:count, None] == ids[count:])).scatter_(1, targets[:, None], False)
    scores = embeddings[:count] @ embeddings[count:].T / temperature
    return cross_entropy(scores.masked_fill(is_right, -torch.inf), targets)


def _embed(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """All columns share one forward pass, as DDP expects. Hidden states are averaged over each text's tokens."""
    inputs, width, pads_left = {}, batch._labels.shape[1], batch._spec.padding_side == "left"
    for key, fill in ("input_ids", batch._spec.pad_id), ("attention_mask", 0):
        columns = [(its, width - its.shape[1]) for name, its in batch.items() if name.endswith(f"_{key}")]
        inputs[key] = torch.cat([pad(its, (gap, 0) if pads_left else (0, gap), value=fill) for its, gap in columns])
    if any(map(is_sentence_model, model.modules())):
        return model(inputs)["sentence_embedding"]
    outputs = model(**inputs)
    states, mask = outputs if isinstance(outputs, torch.Tensor) else outputs[0], inputs["attention_mask"][..., None]
    return states if states.dim() == 2 else (states * mask).sum(1) / mask.sum(1)
