"""Examine: what the commands find out about data and configs. Each result's fields are the keys of its JSON."""
