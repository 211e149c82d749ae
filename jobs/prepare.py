"""Run `raypipe prepare` on a cluster.

    python jobs/prepare.py CONFIG OUT --address http://127.0.0.1:8265

submits the current folder as a job and follows its log. Without --address it prepares right here: under
`ray job submit` that is on the cluster, and elsewhere on a local Ray.
"""

import asyncio
import shlex
from pathlib import Path
from typing import Annotated

import typer
import yaml
from ray.job_submission import JobStatus, JobSubmissionClient

from raypipe.cli.main import main as raypipe_command


async def follow(client: JobSubmissionClient, job: str) -> None:
    async for text in client.tail_job_logs(job):
        print(text, end="")


def main(
    context: typer.Context,
    address: Annotated[str | None, typer.Option(help="The cluster's job server.")] = None,
    runtime_env: Annotated[
        Path | None, typer.Option(help="Such as jobs/runtime_env.yaml, to install packages.")
    ] = None,
) -> None:
    """Takes the arguments of `raypipe prepare`. OUT must be storage that every node sees."""
    arguments = ["prepare", *context.args]
    if address is None:
        raypipe_command(arguments)
        return
    client = JobSubmissionClient(address)
    environment = yaml.safe_load(runtime_env.read_bytes()) if runtime_env else {}
    job = client.submit_job(
        entrypoint=shlex.join(["python", "-m", "raypipe", *arguments]), runtime_env=environment | {"working_dir": "."}
    )
    asyncio.run(follow(client, job))
    if (status := client.get_job_status(job)) != JobStatus.SUCCEEDED:
        raise SystemExit(f"Job {job} is {status}.")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
