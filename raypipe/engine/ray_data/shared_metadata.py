"""A pipeline's metadata in the object store."""

import pickle
from dataclasses import dataclass

import ray

from raypipe.engine.ray_data.holder import share_objects
from raypipe.stages.metadata import Metadata

_MOST_KEPT = 4
_loaded: dict[str, Metadata] = {}


@dataclass(frozen=True)
class SharedMetadata:
    """Each worker loads it once, and so keeps its tokenizer warm."""

    id: str
    pickled: "ray.ObjectRef[bytes]"

    @staticmethod
    def of(metadata: Metadata) -> "SharedMetadata":
        share_objects(metadata.config)
        return SharedMetadata(metadata.id, ray.put(pickle.dumps(metadata)))

    def get(self) -> Metadata:
        if (metadata := _loaded.get(self.id)) is None:
            metadata = _loaded[self.id] = pickle.loads(ray.get(self.pickled))
            for oldest in list(_loaded)[:-_MOST_KEPT]:
                _loaded.pop(oldest, None)
        return metadata
