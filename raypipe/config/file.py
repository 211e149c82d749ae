"""Reading a config from YAML."""

from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from raypipe.config.section import brief
from raypipe.config.settings import Config
from raypipe.errors import ConfigError

_MOST_ITEMS = 1_000_000
_MOST_DIGITS = 1000


class _StrictLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        if _count_items(node, {}) > _MOST_ITEMS:
            raise yaml.YAMLError(f"it has more than {_MOST_ITEMS:,} items, counting each use of an alias")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys, and say nothing."""
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                problem = f"the key {brief(key.value)} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """A huge integer takes minutes to work out if it is written in base 60, and no message could print it."""
        if node.tag == "tag:yaml.org,2002:int" and len(node.value) > _MOST_DIGITS:
            problem = f"a number has more than {_MOST_DIGITS:,} digits"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_object(node, deep)


def _count_items(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    """Aliases of aliases let a few lines stand for billions of items, so each node is visited only once."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in known:
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[node] = 1 + sum(_count_items(child, known) for child in children)
    return known[node]


def read_config(path: Path) -> Config:
    path = path.expanduser().absolute()
    if path.is_dir():
        raise ConfigError(f"{path} is a folder, not a config. `raypipe inspect PATH -o FILE` writes one for data.")
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _StrictLoader)
    except OSError as error:
        raise ConfigError(f"The config {path} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise ConfigError(
            f"{path} is nested hundreds of levels deep, or an alias lies inside its own anchor."
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    try:
        return Config.of(settings).anchored(path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
