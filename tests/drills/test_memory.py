import time

import pytest
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from tests.support import pipeline


@pytest.mark.parametrize("megabytes", [150, 300])
def test_a_gigabyte_passes_a_small_object_store_and_a_slow_consumer_without_spilling_a_block(
    start_cluster, tmp_path, monkeypatch, megabytes
):
    if megabytes == 300:  # With room to spare, Ray frees once a second, and the peak would depend on the timing.
        monkeypatch.setenv("RAY_free_objects_batch_size", "1")
    cluster = start_cluster({"num_cpus": 2, "object_store_memory": megabytes * 10**6})
    state = get_state_from_address(cluster.address)
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(2**30)
    tokens, used = 0, []
    with pipeline({"path": tmp_path, "dtype": "uint16"}, seq_len=2048, global_size=256).loader() as loader:
        for batch in loader:
            tokens += batch.num_tokens
            if batch.step % 16 == 0:
                time.sleep(0.3)
                store = get_memory_info_reply(state).store_stats
                used.append(store.object_store_bytes_used)
    assert (tokens, store.object_store_bytes_fallback) == (2**29, 0)
    # If the store touches Ray's threshold before a used block is freed, Ray spills a few small objects.
    assert store.spilled_bytes_total < 2**22
    assert 2**25 < max(used) < 0.8 * megabytes * 10**6  # A window has 32 MiB, and Ray spills from there on.
