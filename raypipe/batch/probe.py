"""Running a user's model on tiny batches, and leaving it as it was."""

import inspect
import random
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from raypipe.batch.collate import collate_rows
from raypipe.batch.spec import BatchSpec
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.documents import Documents

_LARGEST_SAVED_BUFFER = 2**20
"""Larger buffers are quantized weights or masks, which no forward pass changes."""


class ProbeError(Exception):
    """The model did not run on a batch, or gave nothing that can be compared. The model's own error is the cause."""


class Output(NamedTuple):
    values: torch.Tensor
    """The logits or hidden states as `[lines, width, features]`, or as `[lines, features]` if they are pooled."""
    loss: float | None
    has_logits: bool = False
    """Whether the model calls those values its logits."""


class Lookups(TorchFunctionMode):
    """Notes the indices and the number of rows of each look-up in an embedding table.

    It also stops a look-up outside its table, which on a GPU would leave the device unusable.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[list[int], int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding:
            indices, rows = args[0].flatten().tolist(), len(args[1])
            self.seen.append((indices, rows))
            if max(indices, default=0) >= rows:
                raise IndexError(f"index {max(indices)} is outside an embedding table of {rows} rows")
        return func(*args, **kwargs or {})


class Probe:
    """Calls a model as a training loop would, with `model(**batch)`."""

    def __init__(self, model: torch.nn.Module) -> None:
        # These wrappers change no output, and DDP would take each pass for a part of a training step.
        while isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel) or _is_compiled(
            model
        ):
            (model,) = model.children()
        self.model = model
        devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
        self.device = next(devices, torch.device("cpu"))

    def batch(self, rows: Sequence[Sequence[Array]], spec: BatchSpec) -> dict[str, Any]:
        """The model's arguments for rows of documents, without labels."""
        documents = [document for row in rows for document in row]
        joined = Documents.of(np.concatenate(documents), np.array(list(map(len, documents))))
        batch = collate_rows(joined, offsets_of(np.array(list(map(len, rows)))), spec, str(self.device))
        return {key: value for key, value in batch.items() if key not in ("labels", "shift_labels")}

    def run(self, arguments: Mapping[str, Any]) -> Output:
        """Every pass starts from the same random state, so that equal arguments give equal outputs."""
        devices = [] if self.device.type == "cpu" else [self.device]
        states = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"):
                return _read_output(self._call(arguments), *arguments["input_ids"].shape)
        except Exception as error:
            raise ProbeError(f"{type(error).__name__}: {str(error).strip():.300}") from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Inside, the model is in evaluation mode, and nothing is compiled. Afterwards it is as it was."""
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), warnings.catch_warnings(), ExitStack() as undo:
            warnings.simplefilter("ignore")
            for buffer in self.model.buffers():
                if buffer.numel() <= _LARGEST_SAVED_BUFFER and not (
                    buffer.is_meta or torch.nn.parameter.is_lazy(buffer)
                ):
                    undo.callback(_restore, buffer, buffer.clone())
            sharded: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
            for module in self.model.modules():
                if vars(module).get("attention_type") == "block_sparse" and hasattr(module, "set_attention_type"):
                    undo.callback(_restore_sparse_attention, module)
                # `eval()` is not called, since some modules merge their weights in it.
                undo.callback(setattr, module, "training", module.training)
                # RWKV rescales its weights in place whenever it finds that its mode has changed.
                module.training = not vars(module).get("layers_are_rescaled", True)
                if isinstance(module, sharded):  # A pass with no backward leaves the root's weights gathered.
                    undo.callback(module.reshard)
            yield

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        """A plain module may name just a few of a batch's keys, or take the ids under a name of its own."""
        parameters = list(inspect.signature(self.model.forward).parameters.values())
        named, ids = {parameter.name for parameter in parameters}, arguments["input_ids"]
        if is_sentence_model(self.model):
            return self.model({"input_ids": ids, "attention_mask": arguments["attention_mask"]})["sentence_embedding"]
        if _takes_ids_first(parameters):
            # nanoGPT gives only the last place's logits unless it is given targets.
            offered = {**arguments, "targets": arguments.get("labels", ids)}
            return self.model(ids, **{one.name: offered[one.name] for one in parameters[1:] if one.name in offered})
        if named <= {*arguments, "labels", "shift_labels"}:
            arguments = {key: value for key, value in arguments.items() if key in named}
        return self.model(**arguments)


def is_sentence_model(model: torch.nn.Module) -> bool:
    """A model of sentence-transformers takes one dict, and does its own pooling."""
    return any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__)


def _takes_ids_first(parameters: list[inspect.Parameter]) -> bool:
    """Tells whether a `forward` has no `input_ids`, and needs nothing but its first argument."""
    if not parameters or any(one.name == "input_ids" for one in parameters):
        return False
    first, *others = parameters
    is_positional = first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    return is_positional and all(one.default is not one.empty for one in others)


def _is_compiled(model: torch.nn.Module) -> bool:
    return type(model).__name__ == "OptimizedModule"


def _restore_sparse_attention(module: Any) -> None:
    """BigBird gives up sparse attention for good when it sees a short input. Going back draws random numbers."""
    with torch.random.fork_rng([]):
        module.set_attention_type("block_sparse")


def _restore(buffer: torch.Tensor, saved: torch.Tensor) -> None:
    if not torch.equal(buffer, saved):
        buffer.copy_(saved)


def _read_output(output: Any, height: int, width: int) -> Output:
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    tensors = [part for part in parts if isinstance(part, torch.Tensor) and part.is_floating_point()]
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    values = next((part for part in (named.get("logits"), *tensors) if getattr(part, "ndim", 0) >= 2), None)
    loss = named.get("loss") if named else next((part for part in tensors if not part.dim()), None)
    if values is None:
        raise ValueError("the model gave neither logits nor hidden states")
    if values.dim() == 2 and len(values) == height * width:
        values = values.unflatten(0, (height, width))
    if len(values) != height or (values.dim() > 2 and values.shape[1] < width):
        raise ValueError(f"the model's output of shape {list(values.shape)} does not have a place for each token")
    if values.dim() > 2:
        values = values[:, -width:].flatten(2)  # Prompt tuning puts virtual tokens in front.
    loss = float(loss.mean()) if isinstance(loss, torch.Tensor) else None
    return Output(values.detach().float().cpu(), loss, named.get("logits") is not None)
