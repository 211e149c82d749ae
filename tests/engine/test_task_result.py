import threading

import numpy as np
import pytest

from raypipe.engine.ray_data.task_result import TaskResult


def test_each_large_array_is_a_column_and_is_not_copied():
    tokens, lengths = np.arange(10**6), np.arange(1000)
    table = TaskResult(0, (lengths, tokens, lengths + 1)).to_table()
    before, large, after = TaskResult.from_table(table).get()
    assert table.num_columns == 2
    assert np.shares_memory(large, tokens)
    np.testing.assert_array_equal([before, after], [lengths, lengths + 1])


class NeedsTwoError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize(
    ("error", "arrives_as", "message"),
    [
        (KeyError("odd"), KeyError, "odd"),
        (NeedsTwoError("very", "odd"), RuntimeError, "NeedsTwoError: very odd"),
        (ValueError(threading.Lock()), RuntimeError, "ValueError: <unlocked"),
    ],
)
def test_any_error_travels_with_its_traceback_and_later_stages_do_not_run(error, arrives_as, message):
    def faulty_stage(_):
        raise error

    result = TaskResult.from_table(TaskResult(0).then(faulty_stage).then(pytest.fail).to_table())
    with pytest.raises(arrives_as, match=f"(?s){message}.*in faulty_stage"):
        result.get()
