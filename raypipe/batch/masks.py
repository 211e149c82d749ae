"""Attention masks for a model that cannot tell packed documents apart from their positions."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class DocumentMasks(NamedTuple):
    """ModernBERT takes a mask for each kind of layer. Only with FlashAttention does it follow `cu_seq_lens`."""

    reach: int
    """How many tokens a local layer sees on each side."""
    is_additive: bool
    """Eager attention adds its mask to the scores, while sdpa takes bools."""

    @staticmethod
    def needed_by(config: Mapping[str, Any]) -> "DocumentMasks | None":
        """`config` is a model's. Where it names no kind of attention, transformers chooses sdpa."""
        attention = config.get("attn_implementation") or "sdpa"
        if config.get("model_type") != "modernbert" or attention not in ("sdpa", "eager"):
            return None
        return DocumentMasks(config.get("local_attention", 128) // 2, attention == "eager")

    def build(self, seq_idx: Any) -> dict[str, Any]:
        """Gives masks of shape `[lines, 1, width, width]`, on the device of `seq_idx`."""
        full = seq_idx[:, None, :, None] == seq_idx[:, None, None, :]
        masks = {"full_attention": full, "sliding_attention": full.tril(self.reach).triu_(-self.reach)}
        return {kind: mask.float().log_() for kind, mask in masks.items()} if self.is_additive else masks


def read_model_config(model: Any) -> dict[str, Any]:
    """Gives what `needed_by` reads, from the first of a model's modules that has a config of transformers."""
    configs = (getattr(module, "config", None) for module in getattr(model, "modules", list)())
    config = next((one for one in configs if hasattr(one, "model_type")), None)
    found = {key: getattr(config, key) for key in ("model_type", "local_attention") if hasattr(config, key)}
    return found | {"attn_implementation": getattr(config, "_attn_implementation", None)}
