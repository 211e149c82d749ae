"""Adapters for training frameworks. Each imports its framework, so `import raypipe` loads none of them."""
