"""Writing manifests without Ray."""

import pickle

from raypipe.export.index import index_sources
from tests.support import pipeline


class InProcess:
    """Workers that run here, on what would have travelled. After `most` batches they are killed."""

    size = 2

    def __init__(self, most=None):
        self.most, self.names = most, []

    def map(self, count, batches):
        for number, batch in enumerate(batches):
            if number == self.most:
                raise KeyboardInterrupt
            self.names += [file.name for file in batch.values()]
            yield {}
            yield pickle.loads(pickle.dumps(count))(pickle.loads(pickle.dumps(batch)))


def index(sources, workers=None, **settings):
    """What was done for each source that names a manifest."""
    return index_sources(pipeline(sources, **settings).config, lambda: workers or InProcess()).sources
