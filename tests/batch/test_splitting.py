import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from tests.support import numbered


def test_a_slice_by_hand():
    batch = raypipe.collate([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9, 1, 2]}], layout="packed")
    second = batch.split_sequence(1, 2)
    assert {key: value.tolist() for key, value in second.items() if isinstance(value, torch.Tensor)} == {
        "input_ids": [[9, 1, 2, 0]],
        "labels": [[1, 2, -100, -100]],
        "shift_labels": [[1, 2, -100, -100]],
        "position_ids": [[1, 2, 3, 0]],
        "seq_idx": [[1, 1, 1, 2]],
        "cu_seq_lens_q": [0, 3, 7, 8],
        "cu_seq_lens_k": [0, 3, 7, 8],
    }
    assert (second.alignment, second.supervised_tokens, second.num_tokens) == ("shifted", 2, 3)
    assert second.scale(torch.tensor(1.0)) == pytest.approx(2 * 2 / 5)
    assert second.whole_segment_ids.tolist() == [[0, 0, 0, 1, 1, 1, 1, -1]]
    assert batch.split_sequence(0, 2, zigzag=True)["input_ids"].tolist() == [[5, 6, 2, 0]]
    assert batch["labels"].tolist() == [[-100, 6, 7, -100, 9, 1, 2]]


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.sampled_from([("packed", "right"), ("padded", "right"), ("padded", "left")]),
    st.sampled_from(["next_token", "shifted", "same_position"]),
    st.integers(1, 4),
    st.booleans(),
)
def test_the_slices_make_up_the_batch_with_shifted_labels(lengths, form, labels, size, zigzag):
    examples, settings = [{"input_ids": ids} for ids in numbered(lengths)], {"layout": form[0], "padding_side": form[1]}
    batch = raypipe.collate(examples, labels=labels, pad_id=0, **settings)
    whole = raypipe.collate(examples, labels=labels.replace("next_token", "shifted"), pad_id=0, **settings)
    slices = [batch.split_sequence(rank, size, zigzag).to("cpu") for rank in range(size)]
    order, width = torch.cat([one.sequence_indices for one in slices]).argsort(), batch["input_ids"].shape[1]
    assert len({one["input_ids"].shape for one in slices}) == 1
    assert all(set(one) == set(whole) for one in slices)
    for key in [key for key in whole if not key.startswith(("cu_", "max_", "use_"))]:
        joined = torch.cat([one[key] for one in slices], dim=1)[:, order]
        assert joined.dtype == whole[key].dtype
        assert torch.equal(joined[:, :width], whole[key])
    assert torch.equal(torch.cat([one.segment_ids for one in slices], dim=1)[:, order], slices[0].whole_segment_ids)
    assert sum(one.supervised_tokens for one in slices) == batch.supervised_tokens
    assert sum(one.num_tokens for one in slices) == sum(lengths)


def test_bad_arguments():
    batch = raypipe.collate([{"input_ids": [1, 2]}], layout="packed")
    with pytest.raises(raypipe.ConfigError, match="rank is 2, but .* size is 2"):
        batch.split_sequence(2, 2)
    with pytest.raises(raypipe.ConfigError, match="slice already"):
        batch.split_sequence(0, 2).split_sequence(0, 2)
