"""Engines turn planned windows into blocks, in order and a bounded distance ahead.

`base.py` decides what to ask for. An engine's own prefetcher only submits a window and gives a future for it: on
threads in `local.py`, and on Ray Data in `ray_data/`.
"""
