"""What the formats share whose token ids lie end to end."""
