"""A real Llama on a GPU, against each document run alone on the CPU."""

import json

import pytest
import torch

from tests import writers
from tests.integrations import runs
from tests.support import gradients, pipeline, run, steps, tiny_llama, torchrun

pytestmark = pytest.mark.model

ON_GPU = {"use_cpu": False, "num_train_epochs": 2, "save_steps": 3, "eval_strategy": "epoch"}


@pytest.fixture
def data(tmp_path):
    return runs.corpus(tmp_path / "a.parquet")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It remembers for the whole process which device the first Trainer chose."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("attention", "compiled"), [("eager", False), ("sdpa", False), ("sdpa", True), ("flex_attention", False)]
)
@pytest.mark.parametrize("settings", [{}, {"layout": "padded", "pad_id": 0, "padding_side": "left"}])
def test_a_step_has_the_gradient_of_its_documents_alone(data, attention, compiled, settings):
    source, model = pipeline(data, seq_len=16, global_size=5, micro_size=2, **settings), tiny_llama(head_dim=16)
    runs.mean_loss(model, steps(source)[0]).backward()
    expected = gradients(model)
    model.cuda().set_attn_implementation(attention)
    forward = torch.compile(model) if compiled else model
    for rank in range(4):  # So that some batches are filler.
        for batch in run(source, rank=rank, world_size=4, device="cuda"):
            if batch.step == 0:
                (batch.scale(forward(**batch).loss) / 4).backward()
    torch.testing.assert_close(gradients(model).cpu(), expected, atol=1e-4, rtol=1e-3)


def test_trainer_trains_evaluates_and_resumes(data, tmp_path):
    source, model = runs.uneven(data), tiny_llama()
    with pytest.raises(ZeroDivisionError):
        runs.trainer(source, tmp_path / "out", None, [runs.Interrupt(4, lambda: 1 / 0)], **ON_GPU).train()
    trainer = runs.trainer(source, tmp_path / "out", **ON_GPU)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.loader.device.type == "cuda"
    runs.assert_same_training(trainer.state.log_history, runs.by_hand(source, model, epochs=2))
    held_out = runs.held_out_loss(model, source.validation())
    assert runs.logged(trainer.state.log_history, "eval_loss")[-1] == pytest.approx(held_out, rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_in_mixed_precision(data, tmp_path, precision):
    source = runs.uneven(data)
    trainer = runs.trainer(source, tmp_path / "out", **ON_GPU, **{precision: True}, gradient_checkpointing=True)
    trainer.train()
    found, expected = trainer.state.log_history, runs.by_hand(source, epochs=2)
    for key in "loss", "grad_norm":
        assert runs.logged(found, key) == pytest.approx(runs.logged(expected, key), rel=0.05)


UNDER_TORCHRUN = f"""
import json, pathlib, sys
from tests.integrations import runs

source, options = runs.uneven("a.parquet"), {ON_GPU} | json.loads(sys.argv[1])
runs.trainer(source, "out", **options).train()
trainer = runs.trainer(source, "out", **options)
trainer.train(resume_from_checkpoint="out/checkpoint-3")
if trainer.is_world_process_zero():
    pathlib.Path("history").write_text(json.dumps(trainer.state.log_history))
"""


@pytest.mark.parametrize("options", [{}, {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}}])
def test_trainer_on_nccl_with_a_rank_for_each_gpu(data, tmp_path, options):
    script = writers.write(tmp_path / "run.py", UNDER_TORCHRUN)
    torchrun(script, json.dumps(options), ranks=torch.cuda.device_count(), cwd=tmp_path)
    expected = runs.by_hand(runs.uneven(data), epochs=2)
    runs.assert_same_training(json.loads((tmp_path / "history").read_text()), expected)


FINDING_DEVICES = """
import torch
from tests.support import pipeline

for backend in None, "nccl", "cpu:gloo,cuda:nccl", "gloo":
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    with pipeline("a.parquet").loader() as loader:
        print("device", next(iter(loader))["input_ids"].device)
    torch.distributed.destroy_process_group()
"""


def test_batches_go_to_the_gpu_if_the_process_group_is_for_gpus(data, tmp_path):
    printed = torchrun(writers.write(tmp_path / "run.py", FINDING_DEVICES), ranks=1, cwd=tmp_path).splitlines()
    assert [line.split()[1] for line in printed if line.startswith("device")] == ["cuda:0", "cuda:0", "cuda:0", "cpu"]
