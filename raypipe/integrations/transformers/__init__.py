"""transformers' `Trainer`, fed by a pipeline."""

from importlib.util import find_spec

if _missing := [name for name in ("transformers", "accelerate") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"PipelineTrainer needs {' and '.join(_missing)}. Run `pip install {' '.join(_missing)}`.", name=_missing[0]
    )

from raypipe.integrations.transformers.trainer import PipelineTrainer

__all__ = ["PipelineTrainer"]
