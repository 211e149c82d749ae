"""Which samples go into which window, as a pure function of the catalog and the seed.

Every order is a `Plan`. Nothing here reads data: an order that keeps files open is handed `Readers` that do.
"""
