import os
import re

import pytest
import torch

import raypipe
from raypipe import config
from tests import docs, writers
from tests.integrations.old_recipe import OLD_RECIPE
from tests.support import ROOT, SMOL, python, tiny_llama, torchrun

pytestmark = pytest.mark.model

TORCHRUN, TRAINER, OWN_LOSS, METRICS = docs.examples("docs/recipes.md", "torchrun", "transformers' Trainer")
OTHER_RECIPES = docs.examples(
    "docs/recipes.md", "Shifted labels", "A document mask for flex attention", "torch.distributed.checkpoint"
)


@pytest.fixture(autouse=True)
def example_folder(tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(
    "page", ["loader", "order", "streaming", "selection", "tokenizers", "finetuning", "objects", "storage"]
)
def test_a_pages_examples_run_and_their_own_assertions_hold(page):
    sources = docs.examples(f"docs/{page}.md")
    assert "assert" in "".join(sources)
    docs.run_examples(sources, docs.given_names())


def test_the_examples_of_the_objectives_run():
    names = docs.run_examples(docs.examples("docs/objectives.md"), docs.given_names(49152))
    assert all(next(names[model].parameters()).grad.any() for model in ("encoder", "classifier", "embedder"))


def test_the_readmes_example_trains():
    names = docs.run_examples(docs.examples("README.md")[:1], docs.given_names(50257))
    assert not torch.equal(weights(names["model"]), weights(tiny_llama(50257)))


def test_the_readmes_fine_tuning_goes_from_two_names_to_a_saved_model(tmp_path, request):
    """The hub on loopback has a tiny model with the real tokenizer, and chats laid out as in the real data set."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (tokenizer := AutoTokenizer.from_pretrained(SMOL)).save_pretrained(tmp_path / "model")
    (base := tiny_llama(len(tokenizer), max_position_embeddings=2048)).save_pretrained(tmp_path / "model")
    chats = [
        [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One. " * n}] for n in (1, 2, 3, 3000)
    ]
    data = writers.parquet(tmp_path / "chats.parquet", source=["Dove"] * 4, messages=chats, num_turns=[2] * 4)
    hub = request.getfixturevalue("hub")
    hub.push(SMOL, {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()})
    hub.push("trl-lib/Capybara", {f"data/{s}-00000-of-00001.parquet": data.read_bytes() for s in ("train", "test")})

    # In a process of its own, since transformers keeps the endpoint that it had at import.
    guard = "from tests.hub import assert_on_loopback\nassert_on_loopback()\n"
    python("-c", guard + docs.examples("README.md")[1], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    change = weights(AutoModelForCausalLM.from_pretrained("tuned")) - weights(base)
    assert 0 < change.abs().max() < 1e-3
    assert AutoTokenizer.from_pretrained("tuned").apply_chat_template(chats[0]) == tokenizer.apply_chat_template(
        chats[0]
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_shifted_flex_and_checkpoint_recipes():
    names = docs.run_examples(OTHER_RECIPES, docs.given_names())
    batch, x = names["batch"], names["q"].transpose(0, 1).flatten(1, 2)
    parts = x.split(batch["cu_seq_lens_q"].diff().tolist(), dim=1)
    alone = [torch.nn.functional.scaled_dot_product_attention(part, part, part, is_causal=True) for part in parts]
    torch.testing.assert_close(names["attended"].transpose(0, 1).flatten(1, 2), torch.cat(alone, dim=1))
    assert not torch.equal(weights(names["model"]), weights(tiny_llama(259)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_trainer_recipes_train_evaluate_and_save(tmp_path):
    names = docs.run_examples([TRAINER], docs.given_names())
    assert [entry["step"] for entry in names["trainer"].state.log_history if "eval_loss" in entry] == [2, 4]
    assert (tmp_path / "out/checkpoint-4/loader.json").exists()
    before = weights(names["model"])
    assert not torch.equal(before, weights(tiny_llama(259)))
    after = weights(docs.run_examples([OWN_LOSS], names)["model"])
    assert after.isfinite().all()
    assert not torch.equal(after, before)
    assert 0 < docs.run_examples([METRICS], names)["metrics"]["eval_accuracy"] < 1


def test_two_ranks_under_torchrun_train_as_one_does(tmp_path):
    script = """
import torch
from tests import docs
from tests.test_docs import OLD_RECIPE, TORCHRUN, weights
from accelerate import PartialState
PartialState(cpu=True)
trained = docs.run_examples([OLD_RECIPE.replace("report_to=[]", "report_to=[], use_cpu=True")], docs.given_names())
plain = docs.run_examples([TORCHRUN.replace("torch.distributed.init_process_group", "str")], docs.given_names())
if plain["loader"].rank == 0:
    torch.save([weights(plain["model"]), weights(trained["model"]), plain["loader"].world_size], "two.pt")
"""
    torchrun(writers.write(tmp_path / "two.py", script), cwd=tmp_path)
    by_hand, by_trainer, world_size = torch.load(tmp_path / "two.pt")
    one_epoch = docs.examples("docs/loader.md")[0].replace("loader.epoch < 2", "loader.epoch < 1")
    assert world_size == 2
    torch.testing.assert_close(by_hand, weights(docs.run_examples([one_epoch], docs.given_names())["model"]))
    for source in OLD_RECIPE, OLD_RECIPE.replace(".train()", ".train('out/checkpoint-2')"):
        names = docs.run_examples([source], docs.given_names())
        torch.testing.assert_close(weights(names["model"]), by_trainer)
        assert names["loader"].step == 4


def test_the_manual_names_every_setting_and_public_name_and_its_links_lead_somewhere():
    pages = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
    text = "".join(page for path, page in pages.items() if path.name != "CHANGELOG.md")
    keys = [key for section in config.Section.__subclasses__() if section.prefix for key in section.model_fields]
    assert [name for name in [*map("`{}`".format, keys), *raypipe.__all__] if name not in text] == []
    for path, page in pages.items():
        for target, anchor in re.findall(r"]\(([\w/.]+\.md)#?([\w-]*)\)", page):
            headings = re.findall(r"^#+ (.*)", pages[(path.parent / target).resolve()], re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)]
