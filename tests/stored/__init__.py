"""What users of each release may have stored. A version's folder is written once, and never changed."""

import json
from itertools import islice

from tests.support import plain

TEXT = "The ninth café, 42 naïve oaks\tand  a 🙂."
FOLLOWING_BATCHES = 12


def following(loader):
    """The next batches, as JSON holds them. They run on into later epochs."""
    batches = (plain(batch) for _ in range(FOLLOWING_BATCHES) for batch in loader)
    endings = "input_ids", "marks", "origins"
    pinned = ({key: its for key, its in batch.items() if key == "labels" or key.endswith(endings)} for batch in batches)
    return json.loads(json.dumps(list(islice(pinned, FOLLOWING_BATCHES))))
