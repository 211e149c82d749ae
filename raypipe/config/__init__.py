"""The settings of a pipeline, and every check of them that needs neither the data nor its formats."""

from raypipe.config.objective import ObjectiveConfig
from raypipe.config.section import Overlong, Section
from raypipe.config.settings import (
    Alignment,
    BatchConfig,
    Config,
    Layout,
    OrderConfig,
    PackingConfig,
    Side,
    StorageConfig,
    Strategy,
)
from raypipe.config.source import SourceConfig
from raypipe.config.tokenizer import TokenizerConfig
