"""What an integration checks before training: its packages, the pipelines that it was given, and the model."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any
from weakref import WeakSet

import torch

from raypipe.errors import ConfigError
from raypipe.pipeline import Pipeline

EvalPipelines = Pipeline | Mapping[str, Pipeline] | None
"""One pipeline to evaluate on, several by name, or none."""


def require(integration: str, package: str) -> None:
    """Raises unless a package is installed. The extra of the same name has the versions that are supported."""
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"{integration} needs {package}. Install raypipe's `{package}` extra.", name=package)


def list_pipelines(pipeline: Pipeline, eval_pipeline: EvalPipelines) -> list[Pipeline]:
    """Gives the pipeline to train on, and then those to evaluate on."""
    evaluated: Any = eval_pipeline.values() if isinstance(eval_pipeline, Mapping) else [eval_pipeline]
    pipelines = [pipeline] if eval_pipeline is None else [pipeline, *evaluated]
    for given in pipelines:
        if not isinstance(given, Pipeline):
            raise ConfigError(f"pipeline and eval_pipeline take a raypipe.Pipeline, not a {type(given).__name__}.")
    return pipelines


def share_commits(pipeline: Pipeline, evaluated: Sequence[Pipeline]) -> None:
    """Has evaluation read a repository at the commit of training. At another, its split might hold trained records."""
    for one in evaluated:
        pipeline._commits.update(one._commits | pipeline._commits)
        one._commits = pipeline._commits


def refuse_broken(rules: Mapping[str, object]) -> None:
    """`rules` has each error's message, and whether its rule is broken."""
    for message, is_broken in rules.items():
        if is_broken:
            raise ConfigError(message)


def require_next_token(trainer: str, pipelines: list[Pipeline], alignments: tuple[str, ...]) -> None:
    """Refuses other targets for a trainer with a loss of its own, which takes labels in one of `alignments`."""
    for config in (pipeline.config for pipeline in pipelines):
        if config.batch.labels not in alignments:
            setting = "batch.labels" if config.objective.type == "causal" else "objective"
            raise ConfigError(f"{trainer} has its own loss, for predicting the next token. Remove {setting}.")


class ModelCheck:
    """Checks a model against each pipeline once. A trainer may call it at every step, as soon as the model can run."""

    def __init__(self, pipelines: list[Pipeline], check_model: bool) -> None:
        self._pipelines, self._is_on = pipelines, check_model
        self._checked = WeakSet[Pipeline]()

    def __call__(self, model: torch.nn.Module, *more: Pipeline) -> None:
        for pipeline in *self._pipelines, *more:
            if self._is_on and pipeline not in self._checked:
                pipeline.check_model(model)
                self._checked.add(pipeline)
