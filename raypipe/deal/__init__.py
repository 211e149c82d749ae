"""Deal: blocks to steps and shares. Every rank works this out alone, and identically."""
