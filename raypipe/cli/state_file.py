"""A loader's state from a file, as training jobs save it."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

from raypipe.errors import StateError


def read_state(path: Path) -> Any:
    """Reads a state from JSON or from what `torch.save` wrote, as the whole of the file or under its key `loader`."""
    import torch

    try:
        if zipfile.is_zipfile(path):
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)  # So no code is run, and no weight is read.
        else:
            saved = json.loads(path.read_bytes())
    except OSError as error:
        raise StateError(f"The state {path} cannot be read: {error.strerror}.") from None
    except (ValueError, RuntimeError, pickle.UnpicklingError):
        raise StateError(
            f"{path} is neither JSON nor a torch checkpoint of plain values. Save `loader.state_dict()` as JSON."
        ) from None
    return saved.get("loader", saved) if isinstance(saved, dict) else saved
