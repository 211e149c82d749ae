"""Train a small Llama on a pipeline, under Ray Train. Copy this file and change the model.

Run it again with the same --storage and --name, and it goes on from its last checkpoint, on any number of workers.
The sources' files are pinned beside the checkpoints, so that one which is damaged or lost later can be blocked.
"""

import logging
import math
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import ray.train
import torch
import torch.distributed
import typer
from ray.train.torch import TorchTrainer, get_device, prepare_model

import raypipe

LOG_EVERY = 20
REPORT_EVERY = 500
"""Steps. A report to Ray Train can hold the workers up for seconds."""

Loss = Callable[[Any, raypipe.Batch], torch.Tensor]
"""Of a model on a batch, after `batch.scale`."""


class Job(NamedTuple):
    make_model: Callable[[], torch.nn.Module]
    training: raypipe.Pipeline
    validations: dict[str, raypipe.Pipeline]
    """By the name of their metric."""
    epochs: float
    learning_rate: float
    checkpoint_every: int | None = None
    """Steps. Each epoch ends with a checkpoint in any case."""
    max_tokens: int | None = None
    make_loss: Callable[[torch.device], Loss] | None = None
    """For another loss than the model's own."""
    allow_source_changes: bool = False


def make_llama(vocab_size: int, seq_len: int) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    size = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 3}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, max_position_embeddings=seq_len, **size))  # type: ignore[arg-type]


def train_loop(job: Job) -> None:
    logging.getLogger().setLevel(logging.WARNING)  # Ray Train logs every report of every worker to the root logger.
    model = job.make_model().to(get_device())
    for pipeline in job.validations.values():
        pipeline.check_model(model)
    with job.training.loader(model=model) as loader:
        optimizer = torch.optim.AdamW(model.parameters(), lr=job.learning_rate)
        parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                states = torch.load(Path(folder, "state.pt"), map_location="cpu")
            try:
                loader.load_state_dict(states.pop("loader"), job.allow_source_changes)
            except raypipe.StateError as error:  # The remedy is named as the command line spells it.
                message = str(error).replace("allow_source_changes=True", "--allow-source-changes")
                raise raypipe.StateError(message) from None
            for name, state in states.items():
                parts[name].load_state_dict(state)
            say(loader, f"resuming at epoch {loader.epoch}, step {loader.step}")
        parallel = prepare_model(model.train())
        loss = job.make_loss(loader.device) if job.make_loss else None
        while loader.epoch < job.epochs and not is_done(loader, job):
            if job.training.config.is_mixture and not loader.progress and not loader.has_next():
                say(loader, "every source has reached its max_passes")
                break
            epoch = loader.epoch
            metrics = {"epoch": epoch, **train_epoch(parallel, optimizer, loader, job, loss, partial(save, parts))}
            metrics |= {name: evaluate(model, pipeline) for name, pipeline in job.validations.items()}
            say(loader, "finished " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
            save(parts, metrics)


def is_done(loader: raypipe.Loader, job: Job) -> bool:
    if job.max_tokens and loader.tokens_seen is None:
        raise raypipe.StateError("The checkpoint does not tell how many tokens were seen. Use --epochs.")
    return job.max_tokens is not None and (loader.tokens_seen or 0) >= job.max_tokens


def save(parts: dict[str, Any], metrics: dict[str, float]) -> None:
    """Every rank must call it, at the same step."""
    loader = parts["loader"]
    with tempfile.TemporaryDirectory() as folder:
        if loader.rank == 0:  # The loader's state, like the model's, is the same on all ranks.
            torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "state.pt"))
        checkpoint = ray.train.Checkpoint.from_directory(folder) if loader.rank == 0 else None
        ray.train.report(loader.metrics() | metrics, checkpoint)


def train_epoch(
    model: Any,
    optimizer: torch.optim.Optimizer,
    loader: raypipe.Loader,
    job: Job,
    own_loss: Loss | None,
    checkpoint: Callable[[dict[str, float]], None],
) -> dict[str, float]:
    """Gives the mean loss of the epoch's steps, or after a resume of those that were left, and each source's latest."""
    first_step, started, before = loader.step, time.perf_counter(), loader.stats()
    loss_sum, mean_loss = torch.zeros((), device=loader.device), math.nan
    names = job.training.source_names
    by_source = torch.zeros(3, len(names), dtype=torch.float64, device=loader.device)
    announced = None
    for batch in loader:
        # Gradients are exchanged once a step, with its last batch.
        with nullcontext() if batch.ends_step or loader.world_size == 1 else model.no_sync():
            output: Any = None if own_loss else model(**batch)
            loss = own_loss(model, batch) if own_loss else batch.scale(output.loss)
            loss.backward()
        loss_sum += loss.detach()
        if not own_loss:
            add_source_losses(by_source, output.logits, batch, has_text=job.training.tokenizer is not None)
        is_last = batch.ends_epoch or (batch.ends_step and is_done(loader, job))
        if batch.ends_step:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            is_due = job.checkpoint_every and loader.step % job.checkpoint_every == 0
            if (preemption := find_preemption()) and preemption != announced:
                say(loader, f"saving at step {loader.step}, as a node is about to be pre-empted")
                is_due, announced = True, preemption
            if is_due and not is_last:
                checkpoint({"epoch": batch.epoch})
        if is_last or (batch.ends_step and loader.step % LOG_EVERY == 0):
            now, seconds = loader.stats(), time.perf_counter() - started
            losses, tokens = sum_over_ranks(loader, loss_sum.item(), now["tokens"] - before["tokens"])
            mean_loss = losses / loader.world_size / (loader.step - first_step)
            source_losses = take_source_losses(loader, by_source, names)
            say(
                loader,
                f"epoch {batch.epoch} {1 if batch.ends_epoch else loader.progress:4.0%}  step {loader.step}  "
                f"loss {mean_loss:.3f}  {tokens / seconds:,.0f} tokens/s  "
                f"waiting for data {(now['wait_seconds'] - before['wait_seconds']) / seconds:.1%}"
                + "".join(f"  {name} {value:.3f}" for name, value in source_losses.items()),
            )
            if is_last:
                return {"loss": mean_loss} | source_losses
            if loader.step % REPORT_EVERY == 0:
                ray.train.report(loader.metrics() | {"loss": mean_loss} | source_losses)
    return {"loss": mean_loss}


def find_preemption() -> object:
    """Gives Ray Train's latest notice that a node will be taken away, if any. Every rank must call it, at each step."""
    return ray.train.get_preemption_info() if hasattr(ray.train, "get_preemption_info") else None


@torch.no_grad()
def add_source_losses(sums: torch.Tensor, logits: torch.Tensor, batch: raypipe.Batch, has_text: bool) -> None:
    """Adds each source's summed loss to the first row, its targets to the second, and their bytes to the third."""
    if batch.supervised_tokens:
        labels, sources = batch["labels"].flatten(), batch.source_ids[batch.segment_ids.flatten()]
        if batch.alignment == "next_token":
            labels, sources = labels.roll(-1), sources.roll(-1)
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), labels, ignore_index=batch.ignore_index, reduction="none"
        )
        # Padding lands on the last segment's source, and adds nothing.
        sums[:2].index_add_(1, sources, torch.stack([losses, labels != batch.ignore_index]).double())
        if has_text:
            sums[2].index_add_(0, batch.source_ids, batch.num_bytes.double())


def take_source_losses(loader: raypipe.Loader, sums: torch.Tensor, names: list[str]) -> dict[str, float]:
    """The mean loss and the bits per byte of each source that had targets since the last call."""
    losses, targets, sizes = torch.tensor(sum_over_ranks(loader, *sums.flatten().tolist())).view(3, -1).tolist()
    sums.zero_()
    means = {f"loss/{name}": loss / count for name, loss, count in zip(names, losses, targets) if count}
    bits = {
        f"bits_per_byte/{name}": loss / math.log(2) / size for name, loss, size in zip(names, losses, sizes) if size
    }
    return means | bits


@torch.no_grad()
def evaluate(model: torch.nn.Module, pipeline: raypipe.Pipeline) -> float:
    """The mean loss of every target in the pipeline's first epoch."""
    model.eval()
    with pipeline.loader() as loader:
        scores = [(model(**batch).loss.item(), batch.supervised_tokens) for batch in loader if batch.supervised_tokens]
    model.train()
    loss, targets = sum_over_ranks(loader, sum(mean * n for mean, n in scores), sum(n for _, n in scores))
    return loss / targets if targets else math.nan


def sum_over_ranks(loader: raypipe.Loader, *values: float) -> list[float]:
    total = torch.tensor(values, dtype=torch.float64, device=loader.device)
    torch.distributed.all_reduce(total)
    return total.tolist()


def say(loader: raypipe.Loader, line: str) -> None:
    if loader.rank == 0:
        sys.stdout.write(f"{line}\n")  # Ray Train would show a `print` twice.


def find_validations(training: raypipe.Pipeline) -> dict[str, raypipe.Pipeline]:
    """Gives a pipeline over the holdout, or in a mixture one for each source's holdout."""
    held = [name for name, source in zip(training.source_names, training.config.sources) if source.holdout]
    if training.config.is_mixture:
        return {f"validation_loss/{name}": training.validation(name) for name in held}
    return {"validation_loss": training.validation()} if held else {}


class FailureLog(ray.train.UserCallback):
    """Tells why the workers stopped, which Ray Train logs only along with its routine."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        rank = min(worker_exceptions)
        sys.stderr.write(f"Worker {rank} failed: {worker_exceptions[rank]}\n")


def absolute(storage: str) -> str:
    return storage if "://" in storage else str(Path(storage).expanduser().absolute())


def pin(pipeline: raypipe.Pipeline, storage: str, name: str) -> raypipe.Pipeline:
    """Fixes the pipeline's files, and its commits on the hub, beside the run's checkpoints."""
    root, mark, options = absolute(storage).partition("?")  # A URL may end in options for its store.
    return pipeline.pinned(f"{root.rstrip('/')}/{name}/manifests{mark}{options}")


def pin_commits(pipeline: raypipe.Pipeline, storage: str, name: str) -> raypipe.Pipeline:
    """Pins a pipeline that reads from the hub, so that no push stops a restart. One over files is left as it is."""
    paths = [path for source in pipeline.config.sources for path in source.paths]
    return pin(pipeline, storage, name) if any(path.startswith("hf://") for path in paths) else pipeline


def fit(job: Job, workers: int, use_gpu: bool, storage: str, name: str, max_failures: int = 3) -> None:
    # Looking at the data here lets bad input fail before any worker starts.
    if not job.make_loss and job.training.has_pairs:
        raise raypipe.ConfigError("The pipeline holds preference pairs, which need a loss of their own. See dpo.py.")
    if not job.make_loss and "none" in [one.config.batch.labels for one in (job.training, *job.validations.values())]:
        raise raypipe.ConfigError("This job's loss needs a label for each token. Remove batch.labels and objective.")
    counts = [job.training.num_samples, *(pipeline.num_samples for pipeline in job.validations.values())]
    samples, *held_out = ("uncounted" if count is None else f"{count:,}" for count in counts)
    print(f"{samples} samples, and {' + '.join(held_out) or 0} held out")
    # Ray Train would show each routine event. Its log files still have those lines.
    has_levels = hasattr(ray.train, "LoggingConfig")
    quiet: dict[str, Any] = {"logging_config": ray.train.LoggingConfig("WARNING")} if has_levels else {}
    raypipe.init_ray(logging_level="warning")
    result = TorchTrainer(
        lambda: train_loop(job),
        scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=absolute(storage),
            failure_config=ray.train.FailureConfig(max_failures=max_failures),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            callbacks=[FailureLog()],  # type: ignore[list-item]
            **quiet,
        ),
    ).fit()
    if result.checkpoint:
        print(f"The last checkpoint is in {result.checkpoint.path}")


def main(
    config: Annotated[Path, typer.Argument(help="The training pipeline's YAML file.")],
    validation: Annotated[Path | None, typer.Option(help="A pipeline to evaluate in place of the holdout.")] = None,
    epochs: Annotated[int | None, typer.Option(help="By default 4, or with --max-tokens no limit.")] = None,
    workers: int = 2,
    use_gpu: bool = False,
    learning_rate: float = 3e-3,
    vocab_size: Annotated[int | None, typer.Option(help="For token files that do not state theirs.")] = None,
    storage: Annotated[
        str, typer.Option(help="For checkpoints: a folder or URL that all nodes see.")
    ] = "~/ray_results",
    name: Annotated[str | None, typer.Option(help="The run's name. By default, the config's.")] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Also save within an epoch.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="TOKENS", help="Stop after the step that reaches so many.")
    ] = None,
    max_failures: Annotated[int, typer.Option(min=-1, help="Restarts in the whole run. -1 is no limit.")] = 3,
    allow_source_changes: Annotated[bool, typer.Option(help="Resume with other sources or filters.")] = False,
) -> None:
    """Train a small Llama, with a checkpoint after each epoch."""
    name = name or config.stem
    training = pin(raypipe.Pipeline.from_yaml(config), storage, name)
    if not (vocab_size := vocab_size or training.vocab_size):
        raise typer.BadParameter("The files do not state their vocabulary.", param_hint="--vocab-size")
    make_model = partial(make_llama, vocab_size, max(training.config.packing.lengths))
    most_epochs = epochs if epochs is not None else math.inf if max_tokens else 4
    validations = find_validations(training)
    if validation:
        validations = {"validation_loss": pin_commits(raypipe.Pipeline.from_yaml(validation), storage, name)}
    job = Job(make_model, training, validations, most_epochs, learning_rate, checkpoint_every, max_tokens)
    fit(job._replace(allow_source_changes=allow_source_changes), workers, use_gpu, storage, name, max_failures)


if __name__ == "__main__":
    try:
        typer.run(main)
    except raypipe.RaypipeError as error:
        raise SystemExit(f"Error: {error}") from None
