"""Seeded changes to bytes and to JSON values, of the kinds that parsers get wrong."""

import copy

from raypipe.formats.tables import thrift

NUMBERS = [0, 1, 2, 7, 127, 255, 2**15, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
ODD_VALUES = [
    None,
    True,
    "",
    "x",
    "7",
    "\0",
    "x" * 5000,
    -1,
    0.5,
    1e300,
    float("nan"),
    float("inf"),
    [],
    {},
    [[]],
    10**30,
]


def mutate_bytes(rng, data, start=0, stop=None):
    """One to three changes, which begin within this stretch."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if not data:
            break
        at, number = min(rng.randrange(start, stop or max(len(data), start + 1)), len(data) - 1), rng.choice(NUMBERS)
        match rng.randrange(12):
            case 0 | 1 | 2:
                data[at] ^= 1 << rng.randrange(8)
            case 3 | 4:
                data[at] = rng.randrange(256)
            case 5:
                data[at] = (data[at] + rng.choice([-2, -1, 1, 2])) % 256
            case 6 | 7:
                width = rng.choice([4, 8])
                at -= at % rng.choice([1, width])
                data[at : at + width] = number.to_bytes(8, "little")[:width]
            case 8 | 9:
                encoded = thrift.varint(2 * number)
                data[at : at + rng.choice([1, len(encoded)])] = encoded
            case 10:
                other = rng.randrange(len(data))
                data[at : at + rng.choice([0, 8])] = data[other : other + rng.choice([0, 8])]
            case _:
                del data[at:]
    return bytes(data)


def mutate_json(rng, value):
    """A copy with one part, at any depth, changed, removed or doubled."""
    root = [copy.deepcopy(value)]
    parent, key = rng.choice(list(_places(root)))
    old = parent[key]
    if parent is not root and rng.random() < 0.1:
        del parent[key]
    elif isinstance(parent, list) and rng.random() < 0.05:
        parent.append(old)
    else:
        parent[key] = mutate_value(rng, old)
    return root[0]


def mutate_value(rng, old):
    if isinstance(old, int | float) and rng.random() < 0.8:
        return rng.choice([old + 1, old - 1, 2 * old, -old, rng.choice(NUMBERS), rng.choice(NUMBERS)])
    if isinstance(old, str) and rng.random() < 0.7:
        return mutate_bytes(rng, old.encode()).decode("latin-1")
    return rng.choice(ODD_VALUES)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
