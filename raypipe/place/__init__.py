"""Place: compact rows to tensors on a device."""
