"""The loader: it joins an engine, the dealer and a placer, and keeps the position that a state records."""
