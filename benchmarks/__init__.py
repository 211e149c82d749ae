"""Measurements. `python -m benchmarks` runs raypipe beside its peers, and `benchmarks.waiting` needs a GPU.

sections/                what is compared
contest, entrants        who takes part, and how they take turns
process, preloaded       the processes in which they run
data, records, writers   the corpus in every form that a contender reads
loaders/, engines        each loader and each tokenizer engine, at its best setting
probes/                  what is measured of them
report, targets, plot    what comes out
"""
