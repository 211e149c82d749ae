"""A train loop that trains nothing, and writes down what every rank was given."""

import json
import os
import tempfile
import time
from pathlib import Path

import ray.train
import torch
from ray.train.torch import TorchTrainer

from tests.support import segments_of


def note_steps(job):
    folder = job["folder"]
    with job["pipeline"].loader() as loader:
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as saved:
                loader.load_state_dict(json.loads(Path(saved, "loader.json").read_text()))
        first_step = loader.step
        while loader.epoch < job["epochs"]:
            for batch in loader:
                if batch.step == job["die_at"] and loader.rank == 1 and not (folder / "died").exists():
                    (folder / "died").touch()
                    os._exit(1)
                note = [first_step, batch.step, loader.rank, loader.world_size, segments_of(batch)]
                with (folder / "steps").open("a") as log:
                    log.write(json.dumps(note) + "\n")
                torch.distributed.all_reduce(torch.ones(1))
                if batch.ends_step and loader.step in job["save_at"]:
                    with tempfile.TemporaryDirectory() as saved:
                        Path(saved, "loader.json").write_text(json.dumps(loader.state_dict()))
                        ray.train.report({}, ray.train.Checkpoint.from_directory(saved) if loader.rank == 0 else None)
                    ray.train.get_all_reported_checkpoints()  # Returns once the controller has it.
                while batch.ends_step and (folder / f"hold {loader.step} {loader.world_size}").exists():
                    time.sleep(0.1)


def trainer(pipeline, folder, scaling, epochs=1, save_at=(), die_at=None):
    return TorchTrainer(
        note_steps,
        train_loop_config={
            "pipeline": pipeline,
            "folder": folder,
            "epochs": epochs,
            "save_at": save_at,
            "die_at": die_at,
        },
        scaling_config=scaling,
        run_config=ray.train.RunConfig(
            storage_path=str(folder), failure_config=ray.train.FailureConfig(max_failures=4)
        ),
    )


def notes(folder):
    log = folder / "steps"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def trained_steps(folder):
    """Each step as the last attempt that reached it saw it, and the (first step, world size) of each attempt."""
    found, attempts = {}, sorted({(first_step, world_size) for first_step, _, _, world_size, _ in notes(folder)})
    for attempt in attempts:
        mine = sorted((note for note in notes(folder) if (note[0], note[3]) == attempt), key=lambda note: note[1:3])
        found = {step: rows for step, rows in found.items() if step < attempt[0]}
        for _, step, _, _, segments in mine:
            found.setdefault(step, []).extend(segments)
    return found, attempts
