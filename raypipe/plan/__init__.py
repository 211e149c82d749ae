"""Plan: which samples go into which window, as a pure function of metadata and the seed."""
