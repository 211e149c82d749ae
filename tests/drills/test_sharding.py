"""PipelineTrainer with a model that two CPU processes shard between them, under DeepSpeed and under FSDP."""

import json

import pytest

from tests import docs, writers
from tests.integrations import runs
from tests.support import ROOT, tiny_llama, torchrun

DEEPSPEED = ROOT / ".venv-deepspeed"

COMMON = """
import json, os, pathlib
import pytest, raypipe
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from tests.batch.test_check_model import tiny
from tests.integrations import runs

source, found = runs.uneven("a.parquet"), {}


def make(name, model=None, **settings):
    AcceleratorState._reset_state()  # accelerate expects one trainer in a process.
    settings |= {"accelerator_config": {"use_configured_state": True}, "optim": "adamw_torch"}
    usual = {"num_train_epochs": 2, "save_steps": 3, "eval_strategy": "epoch"}
    return runs.trainer(source, name, model, **usual | settings)


def train(name, resume=None, model=None, **settings):
    return note(name, make(name, model, **settings), resume)


def note(name, trainer, resume=None):
    trainer.train(resume)
    found[name] = trainer.state.log_history
    pathlib.Path("found " + os.environ["RANK"]).write_text(json.dumps(found))
    return trainer
"""

UNDER_DEEPSPEED = """
import deepspeed
from raypipe.integrations.trl import PipelineSFTTrainer

deepspeed.ops.__compatible_ops__.clear()  # It then uses gloo, and compiles no extension.
os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
PartialState(backend="gloo")


def zero(stage, *offloaded, device="cpu"):
    settings = {"stage": stage} | {f"offload_{name}": {"device": device, "pin_memory": False} for name in offloaded}
    config = {"zero_optimization": settings, "gradient_clipping": "auto", "zero_force_ds_cpu_optimizer": False}
    return {"use_cpu": False, "deepspeed": config}


for stage in 1, 2, 3:
    assert train(f"stage {stage}", **zero(stage)).deepspeed.zero_optimization_stage() == stage
train("resumed", "stage 3/checkpoint-3", **zero(3))
assert train("offloaded 2", **zero(2, "optimizer")).deepspeed.zero_offload_optimizer()
assert train("offloaded 3", **zero(3, "optimizer", "param")).deepspeed.zero_offload_param()
make("learned positions", tiny("gpt2"), max_steps=1, **zero(3)).train()
with pytest.raises(raypipe.ConfigError, match="see each other"):
    make("leaky", tiny("bloom"), **zero(3)).train()
with pytest.raises(raypipe.ConfigError, match="not been tested with offloading to NVMe"):
    make("nvme", **zero(2, "optimizer", device="nvme"))
with pytest.raises(raypipe.ConfigError, match="not been tested with DeepSpeed"):
    make("trl", kind=PipelineSFTTrainer, **zero(2))

from tests.test_recipes import assert_accelerate_trains_as_a_plain_loop

AcceleratorState._reset_state()
os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = "deepspeed.json"
assert assert_accelerate_trains_as_a_plain_loop().distributed_type == DistributedType.DEEPSPEED
"""

FOR_ACCELERATE = {
    "zero_optimization": {"stage": 2},
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.0,
}

UNDER_FSDP = """
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

state = PartialState(cpu=True)
model = AutoModelForCausalLM.from_pretrained("model", distributed_config=DistributedConfig(fsdp_size=2))
trainer = train("sharded when loaded", model=model, save_strategy="no")
assert isinstance(trainer.model.model.layers[0].mlp.up_proj.weight, DTensor)


def shard(name, **config):
    state.distributed_type = DistributedType.MULTI_GPU  # accelerate shards only among what it takes for GPUs.
    return make(name, fsdp=True, fsdp_config={"version": 2, "cpu_ram_efficient_loading": False} | config)


for name, resume in ("sharded by accelerate", None), ("resumed", "sharded by accelerate/checkpoint-3"):
    assert isinstance(note(name, shard(name), resume).model.model.layers[0].mlp.up_proj.weight, DTensor)
trainer = shard("offloaded", cpu_offload=True)
trainer.accelerator.state.fsdp_plugin.cpu_offload.pin_memory = False  # Pinned memory needs a GPU.
note("offloaded", trainer)
with pytest.raises(raypipe.ConfigError, match="not been tested with FSDP1"):  # On CPUs, saving it crashes torch.
    shard("first version", version=1, sync_module_states=False)
"""


def assert_trains_as_one_process_does(script, folder, count):
    source, model = runs.uneven(runs.corpus(folder / "a.parquet")), tiny_llama()
    model.save_pretrained(folder / "model")
    torchrun(writers.write(folder / "two.py", script), cwd=folder)
    expected, held_out = runs.by_hand(source, model, epochs=2), runs.held_out_loss(model, source.validation())
    for rank in 0, 1:
        histories = json.loads((folder / f"found {rank}").read_text())
        assert len(histories) == count
        for history in histories.values():
            runs.assert_same_training(history, expected)
            assert runs.logged(history, "eval_loss")[-1] == pytest.approx(held_out, rel=1e-4)


@pytest.mark.skipif(not DEEPSPEED.exists(), reason="`make drills` installs DeepSpeed")
def test_each_stage_of_deepspeed_trains_as_one_process_does(tmp_path):
    docs.lay_out(tmp_path)
    writers.write(tmp_path / "deepspeed.json", json.dumps(FOR_ACCELERATE))
    finding = f"import sys; sys.path.append({str(DEEPSPEED)!r})"
    assert_trains_as_one_process_does(finding + COMMON + UNDER_DEEPSPEED, tmp_path, 6)


def test_fsdp_trains_as_one_process_does(tmp_path):
    assert_trains_as_one_process_does(COMMON + UNDER_FSDP, tmp_path, 4)
