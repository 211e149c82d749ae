"""Measurements. `python -m benchmarks` runs raypipe beside its peers, and `python -m benchmarks.costs` sizes a cluster.

sections, contest     what is compared, and how the contenders take turns
encoder_sections      the sections on tokenizers, with `apart` for peers that need another environment
data, writers         the corpus in every form that a contender reads
loaders/              one module for each loader, at its best setting
probes/               what is measured of them
report, targets, plot what comes out
"""
