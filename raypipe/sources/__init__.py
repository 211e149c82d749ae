"""Sources: finding the files that a source reads, counting them, manifests, and the choice of its holdout."""
