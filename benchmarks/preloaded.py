"""The slow imports, which a server makes once before it forks a process for each pass. None may start work."""

from importlib import import_module

from benchmarks.process import go_offline

go_offline()  # Some libraries read their settings when they are imported.
for name in "torch", "pandas", "transformers.models.auto.tokenization_auto", "transformers.data.data_collator":
    import_module(name)
import_module("benchmarks.loaders.ours").import_everything()
