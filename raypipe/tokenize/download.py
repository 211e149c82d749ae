"""A model's files from the Hugging Face hub. Each is fetched by name, because a mirror may serve no listing."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars

from raypipe.errors import ConfigError
from raypipe.util import cache


def download(model: str, required: str, optional: Sequence[str]) -> dict[str, Path]:
    """The local copies, by name. An optional file is left out only if the model is known not to have it."""
    with disable_progress_bars():
        try:
            main = Path(hf_hub_download(model, required))
        except Exception as error:  # The hub's errors share no base class.
            raise ConfigError(
                f"tokenizer.path {model!r} is no file or folder, and the hub does not serve its {required}: "
                f"{_reason(error)}"
            ) from error
        found = {name: _download_optional(model, name, commit=main.parent.name) for name in optional}
    return {required: main} | {name: path for name, path in found.items() if path}


def _download_optional(model: str, name: str, commit: str) -> Path | None:
    absence = ["absent from the hub", model, commit, name]
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:
        if _is_not_found(error):
            cache.remember(absence, True)  # The hub's own cache notes a 404 only if it has the hub's headers.
            return None
        if constants.HF_HUB_OFFLINE or cache.recall(absence) or try_to_load_from_cache(model, name, revision=commit):
            return None
        # Going on without the file could mean another chat template or EOS, and so other tokens.
        raise ConfigError(
            f"The hub did not say whether {model!r} has a {name}: {_reason(error)}. "
            "Try again, or set HF_HUB_OFFLINE=1 to use only the files that were downloaded before."
        ) from error


def _is_not_found(error: Exception) -> bool:
    """A mirror's plain 404 arrives as the cause of an error about the connection."""
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return any(getattr(response, "status_code", None) == 404 for response in responses)


def _reason(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
