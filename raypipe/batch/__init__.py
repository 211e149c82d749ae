"""Rows to tensors on a device, and the check that a model would learn the right thing from those tensors."""
