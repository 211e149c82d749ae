"""The rule of a mixture: weighted fair queueing, a row at a time. It is part of the order, down to its rounding.

Of the sources that are not ahead of their share, the next row comes from the one that would soonest be a whole row
behind. That keeps each within about one row of its share, whatever the weights and row lengths.
"""

import numpy as np

from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled


@compiled
def draw_rows(
    chosen: Array,
    sources: Array,
    shares: Array,
    lengths: Array,
    places: Array,
    stops: Array,
    tokens: Array,
    credits: Array,
    tolerance: float,
) -> int:
    """Fills `chosen` with each row's source, and gives how many it drew. It stops after a source's last known row.

    `shares` belong to `sources`, which are those in use. The rest is by source: its next rows are
    `lengths[source, places[source] : stops[source]]`. `places`, `tokens` and `credits` are kept up to date.
    """
    own, ahead, waits = credits[sources], np.empty(len(sources)), np.empty(len(sources))
    for number, source in enumerate(sources):
        ahead[number] = lengths[source, places[source]]
    drawn = 0
    while drawn < len(chosen):
        # Credits add up to 0 unless a source was paused or removed. The others share what it left by their weights.
        surplus = 0.0
        for credit in own:
            surplus += credit
        for number in range(len(own)):
            credit = own[number] - shares[number] * surplus
            wait = (ahead[number] - credit) / shares[number]
            waits[number] = wait if credit >= -tolerance else np.inf
        best, least = 0, waits[0]
        for number in range(1, len(own)):
            if waits[number] < least:
                best, least = number, waits[number]
        source, length = sources[best], ahead[best]
        for number in range(len(own)):
            own[number] += shares[number] * length
        own[best] -= length
        tokens[source] += np.int64(length)
        places[source] += 1
        chosen[drawn] = source
        drawn += 1
        if places[source] == stops[source]:
            break
        ahead[best] = lengths[source, places[source]]
    credits[sources] = own
    return drawn
