"""The `ray` engine: one Ray Data execution, in a hub that hands every rank the same blocks."""
