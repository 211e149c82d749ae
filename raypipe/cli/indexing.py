"""What `raypipe index` prints."""

from raypipe.cli.terminal import Output, Table
from raypipe.export.index import Indexed


def view(done: Indexed) -> Output:
    rows = []
    for source in done.sources:
        samples = "streamed" if source.samples is None else f"{source.samples:,}"
        rows.append([source.name, f"{source.files:,}", f"{source.added:,}", samples, source.manifest])
    yield Table(rows, ["Source", "Files", "Added", "Samples", "Manifest"])
