"""What `raypipe index` prints."""

from raypipe.cli.terminal import Grid, Output
from raypipe.export.index import Indexed


def view(done: Indexed) -> Output:
    rows = []
    for source in done.sources:
        samples = "streamed" if source.samples is None else f"{source.samples:,}"
        rows.append([source.name, f"{source.files:,}", f"{source.added:,}", samples, source.manifest])
    yield Grid(rows, ["Source", "Files", "Added", "Samples", "Manifest"])
