"""raypipe turns text or token shards into the batches that train a language model.

These names are the public interface. Each is imported when first used, so that `import raypipe` loads neither torch
nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_NAMES = {
    "config": ["BatchConfig", "OrderConfig", "PackingConfig", "SourceConfig", "StorageConfig", "TokenizerConfig"],
    "config.objective": ["ObjectiveConfig"],
    "engine.ray_data.start": ["init_ray"],
    "errors": ["ConfigError", "DataError", "RaypipeError", "StateError", "StorageError"],
    "loader.loader": ["Loader"],
    "pipeline": ["Pipeline"],
    "batch.batch": ["Batch"],
    "batch.collate": ["collate"],
    "batch.contrast": ["contrastive_loss"],
    "plan.samplers": ["RandomSampler", "Sampler", "SequentialSampler", "SplitSampler"],
    "tokenize.base": ["Tokenizer"],
    "tokenize.bert": ["BertTokenizer"],
    "tokenize.kinds": ["fit_tokenizer", "load_tokenizer"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from raypipe.batch.batch import Batch as Batch
    from raypipe.batch.collate import collate as collate
    from raypipe.batch.contrast import contrastive_loss as contrastive_loss
    from raypipe.config import BatchConfig as BatchConfig
    from raypipe.config import ObjectiveConfig as ObjectiveConfig
    from raypipe.config import OrderConfig as OrderConfig
    from raypipe.config import PackingConfig as PackingConfig
    from raypipe.config import SourceConfig as SourceConfig
    from raypipe.config import StorageConfig as StorageConfig
    from raypipe.config import TokenizerConfig as TokenizerConfig
    from raypipe.engine.ray_data.start import init_ray as init_ray
    from raypipe.errors import ConfigError as ConfigError
    from raypipe.errors import DataError as DataError
    from raypipe.errors import RaypipeError as RaypipeError
    from raypipe.errors import StateError as StateError
    from raypipe.errors import StorageError as StorageError
    from raypipe.loader.loader import Loader as Loader
    from raypipe.pipeline import Pipeline as Pipeline
    from raypipe.plan.samplers import RandomSampler as RandomSampler
    from raypipe.plan.samplers import Sampler as Sampler
    from raypipe.plan.samplers import SequentialSampler as SequentialSampler
    from raypipe.plan.samplers import SplitSampler as SplitSampler
    from raypipe.tokenize.base import Tokenizer as Tokenizer
    from raypipe.tokenize.bert import BertTokenizer as BertTokenizer
    from raypipe.tokenize.kinds import fit_tokenizer as fit_tokenizer
    from raypipe.tokenize.kinds import load_tokenizer as load_tokenizer
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'raypipe' has no attribute {name!r}")
        return getattr(import_module(f"raypipe.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
