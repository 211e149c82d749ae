"""The settings of a pipeline, checked without touching any data."""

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
from raypipe.config.source import Format, SourceConfig
from raypipe.config.tokenizer import TokenizerConfig
