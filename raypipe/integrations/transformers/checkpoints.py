"""Finding the checkpoint to resume from, and keeping the loader's state in it."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers import TrainerState, TrainingArguments

from raypipe.errors import StateError

logger = logging.getLogger(__name__)

_LOADER_STATE = "loader.json"


@contextmanager
def find_checkpoint(resume: str | bool | None, args: TrainingArguments) -> Iterator[Path | None]:
    """The folder that `resume_from_checkpoint` stands for. A download of Ray Train's lasts as long as the context."""
    if resume is not True:
        yield Path(resume) if resume else None
        return
    reported = _reported_to_ray()
    with reported.as_directory() if reported else nullcontext() as download:
        # `checkpoint` is where Ray's `RayTrainReportCallback` puts Trainer's files.
        folders = [*(Path(download).glob("checkpoint") if download else ()), *_newest_first(args.output_dir)]
        step, folder = next(((state.global_step, one) for one in folders if (state := trainer_state(one))), (0, None))
        if len(steps := set(gather_object([step]))) > 1:
            raise StateError(
                f"The ranks' last checkpoints are of different steps: {sorted(steps)}. Put output_dir on storage that "
                "all nodes share, or set save_on_each_node."
            )
        if folder is None and args.process_index == 0:
            logger.warning("%s holds no checkpoint yet, so training starts afresh.", args.output_dir)
        yield folder


def trainer_state(checkpoint: Path) -> TrainerState | None:
    """None if saving was cut short: Trainer writes this file last."""
    with suppress(FileNotFoundError, json.JSONDecodeError):
        return TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
    return None


def read_loader_state(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / _LOADER_STATE).read_text())
    except (OSError, ValueError) as error:
        raise StateError(
            f"{checkpoint} has no readable {_LOADER_STATE}, so its place in the data is unknown. To start a new run "
            "from its weights, load them into the model, and do not resume."
        ) from error


def write_loader_state(checkpoint: Path, state: dict[str, Any]) -> None:
    (checkpoint / _LOADER_STATE).write_text(json.dumps(state))


def _newest_first(output_dir: str | None) -> list[Path]:
    steps = {folder: folder.name.removeprefix("checkpoint-") for folder in Path(output_dir or "").glob("checkpoint-*")}
    return sorted((folder for folder in steps if steps[folder].isdecimal()), key=lambda folder: -int(steps[folder]))


def _reported_to_ray() -> Any:
    """Ray Train's latest checkpoint, if this is one of its workers. Elsewhere asking for it is a `RuntimeError`."""
    with suppress(RuntimeError):
        return sys.modules["ray.train"].get_checkpoint() if "ray.train" in sys.modules else None
    return None
