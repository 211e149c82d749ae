"""The README and the guide: every example runs, and each output that is shown is the real one.

The page on clusters needs Ray, so tests/drills/test_jobs.py follows it.
"""

import os

import pytest
import torch

from tests import guide, writers
from tests.support import ROOT, SMOL, python, tiny_llama

pytestmark = pytest.mark.model

OPENING, _, FINE_TUNING = (ROOT / "README.md").read_text().partition("\n## Fine-tuning\n")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", ["first-batch", "fine-tuning", "pretraining", "encoder", "trainer"])
def test_a_page_runs_in_an_empty_folder_and_shows_what_it_prints(page):
    with guide.tiny_chat_model():
        guide.follow(guide.read(page))


@pytest.mark.parametrize("shown", ["loss 2.0 in 4 steps", "loss 2.5 in 3 steps", "loss 2.0", "…\n4 steps"])
def test_an_output_that_is_not_the_real_one_is_noticed(shown):
    page = "```sh\necho loss 2.0 in 3 steps\n```\n```text\n{}\n```"
    guide.follow(page.format("…\n2.01 in 3 steps"))
    with pytest.raises(AssertionError):
        guide.follow(page.format(shown))


def test_the_readmes_first_example_is_complete_and_trains():
    names = guide.follow(OPENING)
    with names["pipeline"].loader() as loader:
        batch = next(loader)
    assert names["model"](**batch).loss < 4.5  # Guessing among 259 tokens has a loss of 5.6.
    assert f"about {round(1000 / names['loader'].step / 5) * 5} of them" in OPENING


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
    [(_, program)] = guide.BLOCK.findall(FINE_TUNING)
    python("-c", guard + program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    change = weights(AutoModelForCausalLM.from_pretrained("tuned")) - weights(base)
    assert 0 < change.abs().max() < 1e-3
    assert AutoTokenizer.from_pretrained("tuned").apply_chat_template(chats[0]) == tokenizer.apply_chat_template(
        chats[0]
    )
