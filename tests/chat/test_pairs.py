"""The forms in which pairs of chats are published."""

import pytest
import torch

from tests import writers
from tests.support import SMOL, left_out, pipeline, refusal, remedy, run, segments_of

pytestmark = pytest.mark.model

SYSTEM, ASK, EARLIER, AGAIN, GOOD, BAD = (
    {"role": role, "content": content}
    for role, content in [
        ("system", "Be brief."),
        ("user", "Hello?"),
        ("assistant", "Hi."),
        ("user", "Two and two?"),
        ("assistant", "Four."),
        ("assistant", "Five, I think."),
    ]
)
OPENING = [SYSTEM, ASK, EARLIER, AGAIN]
WHOLE = {"chosen": [*OPENING, GOOD], "rejected": [*OPENING, BAD]}
FORMS = {
    "whole chats": WHOLE,
    "whole chats, and the first question": WHOLE | {"prompt": "Hello?"},
    "whole chats, and the last question": WHOLE | {"prompt": "Two and two?\n"},
    "whole chats, and their opening": WHOLE | {"prompt": OPENING},
    "lists of one message": {"prompt": OPENING, "chosen": [GOOD], "rejected": [BAD]},
    "messages": {"prompt": OPENING, "chosen": GOOD, "rejected": BAD},
    "texts": {"prompt": OPENING, "chosen": GOOD["content"], "rejected": BAD["content"]},
    "sides that go on": {"prompt": OPENING[:3], "chosen": [AGAIN, GOOD], "rejected": [AGAIN, BAD]},
    "sides that repeat the question": {"prompt": OPENING, "chosen": [AGAIN, GOOD], "rejected": [AGAIN, BAD]},
    "ShareGPT": {
        "system": "Be brief.",
        "prompt": [
            {"from": name, "value": one["content"]} for name, one in zip(["human", "gpt", "human"], OPENING[1:])
        ],
        "chosen": {"from": "gpt", "value": GOOD["content"]},
        "rejected": {"from": "gpt", "value": BAD["content"]},
    },
}


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


def check(source, reference, opening):
    (batch,) = run(source)
    assert torch.equal(batch.pairs, torch.tensor([[0, 1]]))
    assert segments_of(batch) == reference.apply_chat_template([[*opening, GOOD], [*opening, BAD]], return_dict=False)
    trained = [reference.decode([label for label in its if label >= 0]) for its in segments_of(batch, "labels")]
    assert trained == ["Four.<|im_end|>", "Five, I think.<|im_end|>"]


@pytest.mark.parametrize(("form", "name"), [*((form, "a.jsonl") for form in FORMS), ("messages", "a.parquet")])
def test_each_form_gives_the_templates_ids_with_loss_on_the_replies_that_differ(
    tmp_path, caplog, reference, form, name
):
    check(pipeline(writers.table(tmp_path / name, [FORMS[form]]), SMOL, seq_len=128), reference, OPENING)
    assert not caplog.messages


def test_a_text_prompt_is_the_users_turn_and_one_that_is_left_out_is_refused(tmp_path, reference):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"prompt": "Hello?", "chosen": GOOD, "rejected": [BAD]}])
    check(pipeline(path, SMOL, seq_len=128), reference, [ASK])
    path = writers.jsonl(tmp_path / "b.jsonl", [{"prompt": "Other?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}])
    assert remedy(refusal(path, SMOL), "ignore") == {"ignore": ["prompt"]}
    check(pipeline({"path": path, "ignore": "prompt"}, SMOL, seq_len=128), reference, [ASK])


def test_equal_chats_and_a_side_with_no_reply_of_its_own_are_counted(tmp_path):
    records = [WHOLE, *(WHOLE | {"rejected": other} for other in (WHOLE["chosen"], OPENING, None))]
    counts = left_out(pipeline(writers.jsonl(tmp_path / "a.jsonl", records), SMOL, seq_len=128))
    assert (counts["equal_pair_records"], counts["no_target_records"]) == (1, 2)
