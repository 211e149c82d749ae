"""Dealing turns blocks into steps, and a step into each rank's share. Every rank works this out alone, and alike."""
