"""datatrove's tokenizing of Parquet text into shards, with a task for each core and without its shuffle."""

import os
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer
from huggingface_hub import hf_hub_download
from loguru import logger

from benchmarks.process import scratch_folder
from benchmarks.shape import GPT2


def prepare(folder: Path, parallelism: int | None) -> None:
    logger.disable("datatrove")
    file, tasks = hf_hub_download(GPT2, "tokenizer.json"), parallelism or len(os.sched_getaffinity(0))
    writer = DocumentTokenizer(str(scratch_folder()), file, eos_token="<|endoftext|>", shuffle_documents=False)
    steps = [ParquetReader(str(folder)), writer]
    LocalPipelineExecutor(steps, tasks, logging_dir=str(scratch_folder()), start_method="fork").run()
