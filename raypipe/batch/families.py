"""What the `config.json` beside a tokenizer tells about the model, for a loop that never shows the model itself."""

import re
from typing import Any

from raypipe.batch.masks import DocumentMasks
from raypipe.errors import ConfigError, printable
from raypipe.stages.metadata import Metadata
from raypipe.tokenize.huggingface import HuggingFaceTokenizer

_ROBERTA_FAMILIES = frozenset(
    """
    camembert data2vec-text esm ibert layoutlmv3 lilt longformer luke markuplm mpnet roberta roberta-prelayernorm
    xlm-roberta xlm-roberta-xl xmod
    """.split()  # noqa: SIM905
)
"""These count positions from the pad id plus one."""

_LEAKING_FAMILIES = frozenset(
    """
    albert bailing_hybrid bamba big_bird bloom convbert cpmant deberta deberta-v2 deepseek_v4 distilbert esmc eurobert
    falcon_h1 falcon_mamba flaubert fnet funnel granitemoehybrid gte ibert inkling2_loop_text inkling2_text
    inkling_text jamba jina_embeddings_v3 kimi_linear lara_mini layoutlm lfm2 lfm2_moe lfm3 longformer mamba mamba2
    megatron-bert minimax mobilebert modernbert mpnet mpt nemotron_h nomic_bert nystromformer olmo_hybrid openai-gpt
    qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen4 qwen4_moe qwen4_moe_text qwen4_text
    recurrent_gemma rembert roformer rwkv squeezebert tapas ultrabert xlm xlnet xlstm yoso zamba zamba2
    """.split()  # noqa: SIM905
)
"""The values of `model_type` that mix packed documents, or keep them apart only with optional kernels."""

_STATEFUL_LAYERS = re.compile("mamba|conv|linear_attention")
"""In a config's `layer_types`, these mark a hybrid of any family."""


def first_position(metadata: Metadata) -> int:
    """The position id of each segment's first token."""
    given, tokenizer = metadata.config.batch.first_position, metadata.tokenizer
    if given is not None or not isinstance(tokenizer, HuggingFaceTokenizer):
        return given or 0
    if family := tokenizer.model_config.get("model_type"):
        is_roberta = str(family) in _ROBERTA_FAMILIES
    else:  # A tokenizer that was saved alone has no config.json. Among encoders, only this family opens with <s>.
        is_roberta = tokenizer.is_bert and tokenizer.spell(tokenizer.opening[0]) == "<s>"
    return (1 if tokenizer.pad_id is None else tokenizer.pad_id) + 1 if is_roberta else 0


def find_masks(metadata: Metadata, model_config: dict[str, Any] | None) -> DocumentMasks | None:
    """`model_config` is that of a model that has been shown. Without one, the tokenizer's family tells."""
    if model_config is None and isinstance(metadata.tokenizer, HuggingFaceTokenizer):
        model_config = metadata.tokenizer.model_config
    is_needed = metadata.objective.model == "masked" and metadata.config.layout == "packed"
    return DocumentMasks.needed_by(model_config or {}) if is_needed else None


def check_family(metadata: Metadata) -> None:
    """Refuse to pack by default for a model that is known to let packed documents see each other."""
    tokenizer = metadata.tokenizer
    if metadata.config.batch.layout or not isinstance(tokenizer, HuggingFaceTokenizer) or not shares_lines(metadata):
        return
    if (family := _leaking_family(tokenizer.model_config)) and not find_masks(metadata, None):
        raise ConfigError(
            f"batch.layout must be given. The tokenizer belongs to a model of type {printable(family)}, which is known "
            f"to let packed documents see each other. {advise_padding(metadata)} If your model does keep them apart, "
            "or they are meant to see each other, set batch.layout to packed."
        )


def shares_lines(metadata: Metadata) -> bool:
    """Whether one line of a batch's tensors may hold several documents."""
    config = metadata.config
    if config.layout == "padded":
        return False
    if config.is_tight and config.batch.micro_size != 1 and config.batch.global_size != 1:
        return True
    return metadata.objective.sides > 1 or any(
        source.config.eos_id is not None
        or source.config.bos_id is not None
        or (config.strategy != "none" and not metadata.encoder(source).is_chunks)
        for source in metadata.sources
    )


def advise_padding(metadata: Metadata) -> str:
    """A sentence with every change that this config needs for padded batches."""
    config, tokenizer, sources = metadata.config, metadata.tokenizer, metadata.sources
    has_pad_id = config.batch.pad_id is not None or (tokenizer is not None and tokenizer.pad_id is not None)
    pad_id = tokenizer.eos_id if tokenizer and tokenizer.eos_id is not None else 0
    # Long documents are split by default only while they are packed.
    is_split = not config.packing.overlong and any(
        config.strategy != "none" and not (one.is_chunks or one.has_examples or one.source.config.overlong)
        for one in map(metadata.encoder, sources)
    )
    changes = {
        "batch.layout to padded": True,
        f"batch.pad_id to {pad_id}": not has_pad_id,
        "packing.strategy to none": config.packing.strategy not in (None, "none"),
        "packing.overlong to split": is_split,
    }
    *others, last = (change for change, is_needed in changes.items() if is_needed)
    advice = f"Set {', '.join(others)} and {last}." if others else f"Set {last}."
    if any(source.config.eos_id is not None or source.config.bos_id is not None for source in sources):
        advice += " Remove sources.eos_id and bos_id, so that each chunk is one document."
    return advice


def _leaking_family(model_config: dict[str, Any]) -> str | None:
    """A model of several modalities has its language model under `text_config`."""
    for config in model_config, model_config.get("text_config"):
        if isinstance(config, dict):
            family = str(config.get("model_type"))
            if (
                family in _LEAKING_FAMILIES
                or config.get("alibi")
                or _STATEFUL_LAYERS.search(str(config.get("layer_types")))
            ):
                return family
    return None
