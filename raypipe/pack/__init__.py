"""Documents to rows. Packing decides from lengths alone, and gives a `Block` that leaves the tokens where they lie."""
