from pathlib import Path


def dealt_steps(pipeline):
    """For each step of the first epoch, the file name, record, offset and length of each of its segments."""
    with pipeline.loader(engine="local") as loader:
        for batch in loader:
            yield [[Path(segment.file).name, *segment[2:]] for segment in batch.segments()]
