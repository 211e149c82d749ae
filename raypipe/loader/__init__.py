"""The loader: it joins an engine, a dealer and a batch builder, and keeps the position that a state records."""
