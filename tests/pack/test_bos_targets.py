"""Where documents open with BOS and have no EOS, BOS is what ends a document."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import writers
from tests.support import documents, numbered, pipeline, run

BOS = 1


@given(lengths=st.lists(st.integers(0, 9), min_size=1, max_size=12), labels=st.sampled_from(["shifted", "next_token"]))
def test_in_token_files_every_token_is_the_target_of_the_one_before_it(folder, lengths, labels):
    tokens = [token for ids in numbered(lengths, first=2) for token in (BOS, *ids)]
    path = writers.write(folder() / "a.bin", np.array(tokens, "<u2").tobytes())
    source = {"path": path, "format": "raw", "dtype": "uint16", "bos_id": BOS}
    expected = [*tokens[1:], -100] if labels == "shifted" else [t if n % 8 else -100 for n, t in enumerate(tokens)]
    batches = run(pipeline(source, labels=labels, sampler="sequential"))
    found = {
        key: [value for batch in batches for value in batch[key][batch.attention_mask].tolist()]
        for key in ("labels", "position_ids")
    }
    assert found["labels"] == expected
    assert [not place for place in found["position_ids"]] == [t == BOS or not n % 8 for n, t in enumerate(tokens)]
    assert [batch.supervised_tokens for batch in batches] == [(batch["labels"] != -100).sum() for batch in batches]
    assert sum(batch.step_supervised_tokens for batch in batches if batch.ends_step) == len(tokens) - expected.count(
        -100
    )


@pytest.mark.parametrize(
    ("add_eos", "settings", "expected"),
    [
        (False, {"labels": "shifted"}, [[97, 98, 256], [99, 256]]),
        (False, {"strategy": "concat"}, [[-100, 97, 98], [256, 99]]),
        (False, {"labels": "shifted", "seq_len": 2, "overlong": "truncate"}, [[97, -100], [99, 256]]),
        (True, {"strategy": "concat"}, [[-100, 97, 98, 257], [-100, 99, 257]]),
    ],
)
def test_text_that_gets_bos_and_no_eos_ends_in_bos(tmp_path, add_eos, settings, expected):
    path = writers.parquet(tmp_path / "a.parquet", text=["ab", "c"])
    assert documents(path, {"type": "byte", "add_bos": True, "add_eos": add_eos}, key="labels", **settings) == expected
