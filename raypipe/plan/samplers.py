"""Orders of sample numbers. They know no files, and work alone or as a pipeline's `order.sampler`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from raypipe.errors import ConfigError
from raypipe.plan.permutation import Permutation, epoch_slice
from raypipe.util.arguments import check_integer
from raypipe.util.digest import derive_key


class Sampler(ABC):
    """Decides which samples make up each epoch, and in what order. Pass an instance as `order.sampler`."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples in the dataset."""

    @abstractmethod
    def indices(self, epoch: int) -> Sequence[int] | np.ndarray:
        """Returns the numbers of an epoch's samples, in order. Samples may be repeated or left out.

        The result must depend on `epoch` alone, because every rank asks for it, sometimes epochs ahead, and again on a
        resume.
        """

    @property
    def epoch_len(self) -> int:
        """The usual number of samples in an epoch."""
        return len(self)


class SequentialSampler(Sampler):
    """A sampler that gives all `n` samples in stored order, in every epoch."""

    def __init__(self, n: int) -> None:
        self._n = check_integer("n", n)

    def __len__(self) -> int:
        return self._n

    def indices(self, epoch: int) -> list[int]:
        """Returns the numbers from 0 to `n - 1`, whatever the epoch."""
        return list(range(self._n))


class SplitSampler(Sampler):
    """A sampler that shuffles all `n` samples, and serves them as `splits` epochs before it shuffles again.

    The lengths of those epochs differ by one sample at most.
    """

    def __init__(self, n: int, seed: int, splits: int) -> None:
        self._n = check_integer("n", n)
        self._seed = check_integer("seed", seed, -(2**63), 2**64 - 1)
        self._splits = max(check_integer("splits", splits), 1)
        if self._splits > max(n, 1):
            raise ConfigError(f"splits is {splits}, but there are only {n} samples. Use at most {max(n, 1)} splits.")

    def __len__(self) -> int:
        return self._n

    @property
    def epoch_len(self) -> int:
        """The number of samples in an epoch. Some epochs have one more if `splits` does not divide `n`."""
        return self._n // self._splits

    def indices(self, epoch: int) -> list[int]:
        """Returns the epoch's part of the shuffled sample numbers."""
        pass_number, start, stop = epoch_slice(self._n, self._splits, check_integer("epoch", epoch))
        permutation = Permutation(self._n, derive_key(self._seed, "sampler", pass_number))
        return permutation.items_at(np.arange(start, stop)).tolist()


class RandomSampler(SplitSampler):
    """A sampler that gives all `n` samples in each epoch, in a new order that follows from `seed` and the epoch."""

    def __init__(self, n: int, seed: int) -> None:
        super().__init__(n, seed, splits=1)


class ListedSampler(Sampler):
    """The same samples in every epoch."""

    def __init__(self, samples: np.ndarray) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def indices(self, epoch: int) -> np.ndarray:
        return self._samples
