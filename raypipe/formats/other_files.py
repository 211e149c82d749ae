"""Recognising files that people name as data but that raypipe cannot read, so that an error can say what to do."""

import re
import struct

from raypipe.storage.files import File

MANIFEST_MAGIC = b"raypipe manifest "
SIGNATURE_BYTES = 263
"""This many of a file's first bytes tell what it is. A tar archive's signature comes last."""
ARCHIVE_NAME = re.compile(r"\.(zip|7z|rar|tgz|tar(\.\w+)?)$", re.IGNORECASE)

_UNPACK = "To read it, unpack it and name the folder"
_WORKBOOK = "an Excel or other workbook. Save its sheet as CSV in UTF-8"
_ZIP = b"PK\x03\x04"
_ZIPS_BY_NAME = {
    (".xlsx", ".xlsm", ".xlsb", ".ods"): _WORKBOOK,
    (".npz",): "an archive of NumPy arrays. Save the array of ids alone, as a .npy file",
    (".pt", ".pth", ".ckpt", ".bin"): "a zip archive, such as a PyTorch model checkpoint",
}
_LLMC_FILES = {
    20240326: "model checkpoint",
    20240327: "debug state",
    20240328: "tokenizer",
    20240522: "multiple-choice evaluation",
    20240527: "training state",
    20240803: "Llama export",
}
_LFS_POINTER = b"version https://git-lfs"
_MAGICS = {
    MANIFEST_MAGIC: "a manifest. Name it as the source's manifest, or exclude it",
    _LFS_POINTER: "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    _ZIP: f"a zip archive. {_UNPACK}",
    b"7z\xbc\xaf\x27\x1c": f"a 7z archive. {_UNPACK}",
    b"Rar!\x1a\x07": f"a RAR archive. {_UNPACK}",
    b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": _WORKBOOK,
    b"\x80\x02\x8a\x0al\xfc\x9cF": "a pickled PyTorch model checkpoint",
    b"GGUF": "a GGUF model checkpoint",
    b"*" * 32: "an llmq file whose writer was stopped before it wrote the header. Write it again",
    b"MMIDIDX\0\0": "a Megatron index. Name the .bin file beside it",
    **{struct.pack("<i", magic): f"an llm.c {what}" for magic, what in _LLMC_FILES.items()},
}
_PATTERNS = {
    re.compile(rb".{257}ustar[\0 ]", re.DOTALL): f"a tar archive. {_UNPACK}",
    re.compile(rb'.{4}\0{4}\{"', re.DOTALL): "a safetensors model checkpoint",
    re.compile(rb"\x80[\x04\x05]\x95.{4}\0{4}", re.DOTALL): "a pickle, which is never loaded",
}


def refuse_other_files(file: File, head: bytes, is_text: bool) -> None:
    """Raise if a file's first bytes, as they are stored or once they are decompressed, show that it is no data.

    A text may begin with any words, so in a text only a Git LFS pointer and binary signatures count.
    """
    if is_text and b"\0" not in head and not head.startswith(_LFS_POINTER):
        return
    name = file.basename.lower()
    found = [what for suffixes, what in _ZIPS_BY_NAME.items() if head.startswith(_ZIP) and name.endswith(suffixes)]
    found += [what for magic, what in _MAGICS.items() if head.startswith(magic)]
    found += [what for pattern, what in _PATTERNS.items() if pattern.match(head)]
    found += [f"a tar archive. {_UNPACK}"] if re.search(r"\.(tgz|tar\.\w+)$", name) else []
    if found:
        raise file.fault(f"is not training data: it is {found[0]}.")
