"""The `ray` engine: each window is made once, by Ray Data's tasks, and every rank gets the same blocks.

A rank's `prefetcher` sends requests to a `broker`, which is the job's `hub` or its node's `relay`. The hub has new
windows made in `production`, where `readers` hold the open pieces and an `execution` runs the tasks.
"""
