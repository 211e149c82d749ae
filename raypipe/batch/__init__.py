"""Batch: rows to tensors on a device."""
