"""A reference model's predictions on disk: in our format, or in llama-perplexity's.

Ours, little-endian:

    "PINTLOGS", uint32 version, uint32 header bytes
    the header, as JSON: model, vocabulary, chunks, length, given, text_digest
    int32 tokens [chunks, length]
    uint16 [scored tokens, vocabulary]: how far each logit is below its row's best, in STEPs

llama-perplexity's:

    "_logits_", uint32 length, int32 vocabulary, int32 chunks
    int32 tokens [chunks, length], before a BOS takes the first place in each
    for each scored token: float32 scale and offset, then uint16 [vocabulary, made even]
"""

import json
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.chat import Tokenizer
from pintpot.core.cache_dir import cache_dir, writing_to
from pintpot.errors import SettingsError
from pintpot.evaluate.chunks import Chunks, default_unscored
from pintpot.evaluate.scorer import LogProbs, log_softmax
from pintpot.formats.output_file import writing

MAGIC, LLAMA_MAGIC = b"PINTLOGS", b"_logits_"
VERSION = 1
STEP = 1 / 1024  # nats: the range is 64, and rounding adds a divergence under 1e-7
LLAMA_FLOOR = -16  # it stores nothing lower, and leaves such tokens out of its sums
MAX_HEADER_BYTES = 2**16


class ReferenceRows(NamedTuple):
    log_probs: LogProbs  # [rows, vocabulary]
    probs: NDArray[np.float32]


def holds_logits(name: str) -> bool:
    if os.path.isfile(name):  # opening a pipe would block
        with suppress(OSError), open(name, "rb") as file:
            return file.read(len(MAGIC)) in (MAGIC, LLAMA_MAGIC)
    return False


class SavedLogits:
    """Rows are read as they are needed, so the file may be far larger than memory.

    It stays open, so another run may replace it meanwhile. Pass `file` if it is open already.
    """

    def __init__(self, path: Path, file: BinaryIO | None = None) -> None:
        self.path = path
        self.model, self.text_digest = path.name, ""
        with self._reading():
            self._file = file or path.open("rb")
            weakref.finalize(self, self._file.close)
            self._file.seek(0)
            self._read_header(self._file)

    def read_by(self, tokenizer: Tokenizer) -> Chunks:
        """The tokens as the reference read them, assuming that it used this tokenizer."""
        return self.chunks if self._is_ours else self.chunks.with_start(tokenizer)

    def rows(self, first: int, count: int) -> ReferenceRows:
        with self._reading():
            self._file.seek(self._start + first * self._row_numbers * 2)
            data = self._file.read(count * self._row_numbers * 2)
            return self._decode(np.frombuffer(data, "<u2").reshape(count, self._row_numbers))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SettingsError(f"Cannot read {self.path}: {error.strerror or error}.") from None
        except (ValueError, TypeError, KeyError, RecursionError, struct.error):
            raise SettingsError(
                f"{self.path} is not a whole file of saved logits. Make it again with "
                "--save-logits."
            ) from None

    def _decode(self, stored: NDArray[np.uint16]) -> ReferenceRows:
        if self._is_ours:
            log_probs = log_softmax(stored * np.float32(-STEP))
            return ReferenceRows(log_probs, np.exp(log_probs))
        scale, least = stored[:, :4].copy().view("<f4").T[:, :, None]
        with np.errstate(all="ignore"):
            log_probs = stored[:, 4 : 4 + self.vocab_size] * scale + least
        if not -np.inf < log_probs.min() <= log_probs.max() < 1:
            raise ValueError
        return ReferenceRows(log_probs, np.exp(log_probs) * (log_probs > LLAMA_FLOOR))

    def _read_header(self, file: BinaryIO) -> None:
        magic = file.read(len(MAGIC))
        self._is_ours = magic == MAGIC
        if self._is_ours:
            version, size = struct.unpack("<II", file.read(8))
            if version != VERSION:
                raise SettingsError(
                    f"{self.path} has logits in format {version}, and this pintpot reads format "
                    f"{VERSION}. Make it again with --save-logits."
                )
            header = json.loads(file.read(min(size, MAX_HEADER_BYTES)))
            self.model, self.text_digest = str(header["model"]), str(header["text_digest"])
            sizes = [header[key] for key in ("length", "vocabulary", "chunks", "given")]
        else:
            sizes = list(struct.unpack("<Iii", file.read(12)))
            sizes.append(default_unscored(sizes[0]))
        length, vocabulary, count, unscored = sizes
        sound = all(type(size) is int and size > 0 for size in sizes) and unscored < length
        if not sound or magic not in (MAGIC, LLAMA_MAGIC):
            raise ValueError
        self.vocab_size: int = vocabulary
        self._row_numbers = vocabulary if self._is_ours else vocabulary + vocabulary % 2 + 4
        self._start = file.tell() + 4 * count * length
        end = self._start + count * (length - unscored) * self._row_numbers * 2
        if end != os.fstat(file.fileno()).st_size:
            raise ValueError
        tokens = np.frombuffer(file.read(4 * count * length), "<i4").reshape(count, length).copy()
        if tokens.min() < 0 or tokens.max() >= vocabulary:
            raise ValueError
        self.chunks = Chunks(tokens, unscored)


class LogitsWriter:
    def __init__(self, file: BinaryIO, path: Path | None) -> None:
        self._file, self._path = file, path

    def read_back(self) -> SavedLogits:
        """Call this after `saving` has ended."""
        return SavedLogits(self._path) if self._path else SavedLogits(cache_dir(), self._file)

    def add(self, log_probs: LogProbs) -> None:
        below = (log_probs.max(axis=1, keepdims=True) - log_probs) / np.float32(STEP)
        # Only the best may be 0, or a close second could take its place.
        steps = np.clip(np.rint(below), below > 0, 2**16 - 1)
        self._file.write(steps.astype("<u2").data)


@contextmanager
def saving(
    path: Path | None, model: str, vocab_size: int, chunks: Chunks, text_digest: str
) -> Iterator[LogitsWriter]:
    """The file appears only when it is whole. With no `path`, it lasts as long as its reader."""
    described = {"model": model, "vocabulary": vocab_size, "text_digest": text_digest}
    shape = {"chunks": len(chunks.tokens), "length": chunks.length, "given": chunks.unscored}
    header = json.dumps(described | shape).encode()
    folder = path.resolve().parent if path else cache_dir()
    with writing(path, overwrite=True) if path else _temporary_file(folder) as file:
        needed, free = 2 * chunks.scored * vocab_size, shutil.disk_usage(folder).free
        if needed > free:
            raise SettingsError(
                f"The reference's logits need {needed / 1e9:.1f} GB in {folder}, and "
                f"{free / 1e9:.1f} GB is free. Lower --chunks, or give --save-logits a file on a "
                "larger disk."
            )
        file.write(MAGIC + struct.pack("<II", VERSION, len(header)) + header)
        file.write(chunks.tokens.astype("<i4").data)
        yield LogitsWriter(file, path)


@contextmanager
def _temporary_file(folder: Path) -> Iterator[BinaryIO]:
    """Left open. It has no name, so even a kill frees its space. /tmp is too often in RAM."""
    with writing_to(folder):
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        yield file
        file.flush()
    except BaseException as error:
        with suppress(OSError):
            file.close()
        if isinstance(error, OSError):
            raise SettingsError(
                f"Cannot keep the reference's logits in {folder}: {error.strerror}. Give "
                "--save-logits a file on another disk."
            ) from None
        raise
