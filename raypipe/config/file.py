"""Reading a config from YAML."""

from pathlib import Path
from typing import Any

import yaml

from raypipe.config.settings import Config
from raypipe.errors import ConfigError


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys, and say nothing."""
        keys = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if key.value in keys[:number]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_config(path: Path) -> Config:
    path = path.expanduser().absolute()
    if path.is_dir():
        raise ConfigError(f"{path} is a folder, not a config. `raypipe inspect PATH -o FILE` writes one for data.")
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _StrictLoader)
    except OSError as error:
        raise ConfigError(f"The config {path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    try:
        return Config.of(settings).anchored(path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
