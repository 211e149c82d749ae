"""The actor's own class, run in this process."""

import asyncio
import logging

from raypipe.engine.ray_data import broker, hub


def test_an_error_in_one_tick_does_not_end_the_watching_and_no_task_is_left_pending(monkeypatch, caplog):
    monkeypatch.setattr(broker, "_TICK_SECONDS", 0.001)
    caplog.set_level(logging.WARNING, "ray.data")  # The hub changes the level, and pytest restores it.

    async def watch():
        actor, sweeps, swept_again = hub.Hub(), [], asyncio.Event()

        def sweep():
            sweeps.append(1)
            if len(sweeps) == 2:
                raise OSError("the cluster did not answer")
            if len(sweeps) == 3:
                swept_again.set()

        actor._registry.sweep = sweep
        await actor.start("handle")
        async with asyncio.timeout(60):
            await swept_again.wait()
        # Ray drops the actor's loop when its job ends, and asyncio then complains of each pending task.
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(watch())
    assert "the cluster did not answer" in caplog.text
