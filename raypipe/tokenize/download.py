"""A model's files from the Hugging Face hub. Each is fetched by name, because a mirror may serve no listing."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils.tqdm import disable_progress_bars

from raypipe.errors import ConfigError, hiding_secrets
from raypipe.util import cache


@hiding_secrets()
def download(model: str, required: str, optional: Sequence[str], revision: str | None = None) -> dict[str, Path]:
    """The local copies, by name. An optional file is left out only if the model is known not to have it."""
    with disable_progress_bars():
        try:
            main = Path(hf_hub_download(model, required, revision=revision))
        except GatedRepoError as error:
            raise ConfigError(
                f"tokenizer.path {model!r} is a gated repository. Ask for access on its page of the hub, and then "
                "log in with `hf auth login` or set HF_TOKEN."
            ) from error
        except Exception as error:  # The hub's errors share no base class.
            at = f" at revision {revision!r}" if revision else ""
            advice = " If it is private or gated, log in with `hf auth login`." if _has_status(error, 401, 403) else ""
            raise ConfigError(
                f"tokenizer.path {model!r} is no file or folder, and the hub does not serve its {required}{at}: "
                f"{_reason(error)}{advice}"
            ) from error
        found = {name: _download_optional(model, revision, name, commit=main.parent.name) for name in optional}
    return {required: main} | {name: path for name, path in found.items() if path}


def _download_optional(model: str, revision: str | None, name: str, commit: str) -> Path | None:
    absence = ["absent from the hub", model, commit, name]
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except Exception as error:
        if _has_status(error, 404):
            cache.remember(absence, True)  # The hub's own cache notes a 404 only if it has the hub's headers.
            return None
        if constants.HF_HUB_OFFLINE or cache.recall(absence) or try_to_load_from_cache(model, name, revision=commit):
            return None
        # Going on without the file could mean another chat template or EOS, and so other tokens.
        raise ConfigError(
            f"The hub did not say whether {model!r} has a {name}: {_reason(error)}. "
            "Try again, or set HF_HUB_OFFLINE=1 to use only the files that were downloaded before."
        ) from error


def _has_status(error: Exception, *statuses: int) -> bool:
    """A mirror's plain 404 arrives as the cause of an error about the connection."""
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return any(getattr(response, "status_code", None) in statuses for response in responses)


def _reason(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
