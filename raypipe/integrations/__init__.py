"""Adapters for training frameworks. Each imports its framework, so `import raypipe` loads none of them.

The adapters share `feeding`, which resumes exactly and scales losses, and `checks` of what they are given.
"""
