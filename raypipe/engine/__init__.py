"""Engines: windows to blocks, in order, a bounded distance ahead."""
