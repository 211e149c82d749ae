"""Pack: tokenized samples to rows, in compact blocks."""
