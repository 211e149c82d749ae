import hashlib

import numpy as np
import pytest

from raypipe import ConfigError, RandomSampler, SequentialSampler, SplitSampler
from raypipe.plan.permutation import Permutation
from raypipe.util.digest import derive_key
from tests import writers


@pytest.mark.parametrize("size", [1, 2, 3, 97, 1023, 1024, 1025, 2047, 2048, 2049, 7919, 65535, 65536, 65537])
def test_a_permutation_is_a_bijection_with_an_inverse(size):
    permutation, positions = Permutation(size, derive_key(size)), np.arange(size)
    items = permutation.items_at(positions)
    assert np.array_equal(np.sort(items), positions)
    assert np.array_equal(permutation.indices_of(items), positions)


def test_a_permutation_reaches_beyond_32_bits():
    permutation, positions = Permutation(2**34 + 7, 1), np.arange(2**34 - 5000, 2**34 + 7)
    items = permutation.items_at(positions)
    assert 2**33 < items.max() < 2**34 + 7
    assert np.array_equal(permutation.indices_of(items), positions)


def neighbour_chi_square(order, bins=32):
    """Near 1 where an item says nothing about the next."""
    bucket = order * bins // len(order)
    counts = np.bincount(bucket[:-1] * bins + bucket[1:], minlength=bins**2)
    return ((counts - counts.mean()) ** 2 / counts.mean()).mean()


def test_neighbours_are_unrelated_as_in_no_affine_order():
    positions = np.arange(100_003)
    assert 0.8 < neighbour_chi_square(Permutation(len(positions), 5).items_at(positions)) < 1.2
    assert neighbour_chi_square(positions * 48271 % len(positions)) > 100


def test_the_order_is_pinned():
    assert RandomSampler(10, 42).indices(0) == [9, 7, 2, 4, 5, 0, 3, 8, 6, 1]
    large = np.array(RandomSampler(100_000, 42).indices(1), "<i8")
    assert hashlib.sha256(large.tobytes()).hexdigest()[:16] == "5343ccbd7d06adb7"


def test_each_epoch_and_seed_has_its_own_reproducible_order():
    orders = [RandomSampler(50, seed).indices(epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, orders))) == 4
    assert orders[3] == RandomSampler(50, 1).indices(1)


def test_split_epochs_tile_the_same_permutation():
    split, whole = SplitSampler(100, 3, 7), RandomSampler(100, 3)
    for pass_number in 0, 1:
        epochs = [split.indices(7 * pass_number + epoch) for epoch in range(7)]
        assert list(map(len, epochs)) == [15, 15, 14, 14, 14, 14, 14]
        assert [index for epoch in epochs for index in epoch] == whole.indices(pass_number)
    assert (len(split), split.epoch_len, whole.epoch_len) == (100, 14, 100)


@pytest.mark.parametrize("splits", [0, 1])
def test_no_splits_or_one_is_the_random_sampler(splits):
    assert SplitSampler(20, 9, splits).indices(2) == RandomSampler(20, 9).indices(2)
    assert SplitSampler(20, 9, splits).epoch_len == 20


def test_the_sequential_sampler_never_changes():
    sampler = SequentialSampler(4)
    assert sampler.indices(0) == sampler.indices(9) == [0, 1, 2, 3]
    assert (len(sampler), sampler.epoch_len) == (4, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SplitSampler(3, 0, 5), "splits is 5, but there are only 3 samples"),
        (lambda: RandomSampler(-1, 0), "n is -1"),
        (lambda: RandomSampler(3, 0).indices(-1), "epoch is -1"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize("size", [1025, 2048, 3000])
def test_a_permutation_looked_up_whole_is_the_one_looked_up_in_parts(size):
    shuffle, parts = Permutation(size, 7), np.array_split(np.arange(size), 5)
    for look_up in shuffle.items_at, shuffle.indices_of:
        assert look_up(np.arange(size)).tolist() == writers.flat(map(look_up, parts))
