"""The default process group of `torch.distributed`. Torch is looked at only if it is imported already."""

import os
import sys


def in_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


def agree(topic: str, proposal: str) -> str:
    """Gives the first proposal that any rank has made. It is no collective, so other ranks need not call it."""
    store = sys.modules["torch.distributed"].group.WORLD.get_group_store()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store may outlive a restart.
    return store.compare_set(f"raypipe {attempt} {topic}", "", proposal).decode()
