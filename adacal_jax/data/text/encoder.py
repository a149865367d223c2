"""Texts, as the token IDs of a pretrained encoder."""

import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from adacal_jax._io import file_names
from adacal_jax._io.files import Json
from adacal_jax._io.memory import check_fits
from adacal_jax._io.tables.opening import open_source
from adacal_jax._io.tables.table import Block, TableReader, as_strings, to_column
from adacal_jax._io.tables.typed import is_frame
from adacal_jax.data.images.streamed import Inputs
from adacal_jax.data.input_type import EncodeOptions, InputBlocks, InputType
from adacal_jax.errors import UserError, one_line

PADDING = -1
_BLOCK_ROWS = 8192


class Tokens(NamedTuple):
    """`[N, L]` token IDs, padded with `PADDING`, and counts of the texts that lose some of their words."""

    ids: np.ndarray
    truncated: int
    empty: int
    unknown: int  # Those that are mostly unknown tokens.


def is_text(x: object) -> bool:
    """Returns whether `x` is a sequence of strings, some of which may be missing."""
    if isinstance(x, str) or is_frame(x) or not hasattr(x, "__iter__") or getattr(x, "ndim", 1) != 1:
        return False
    non_missing = (cell for cell in x if cell is not None and not isinstance(cell, float))  # NaN is a float.
    return isinstance(next(non_missing, None), str)


@dataclasses.dataclass(frozen=True, eq=False)
class Text(InputType):
    """Strings, or one column of a table. `shape` is the most tokens that a text keeps.

    Attributes:
      tokenizer: the content of the encoder's `tokenizer.json`.
      column: the name of the text column.
    """

    name: ClassVar[str] = "text"
    default_pretrained: ClassVar[str | None] = "sentence-transformers/all-MiniLM-L6-v2"

    tokenizer: str = dataclasses.field(default="", repr=False)
    column: str = "text"

    @property
    def preprocessing(self) -> Json:
        return {"column": self.column}

    @property
    def files(self) -> dict[str, str]:
        return {file_names.TOKENIZER: self.tokenizer}

    @classmethod
    def restore(cls, shape: tuple[int, ...], dtype: str, preprocessing: Json, folder: Path) -> Self:
        if not (path := folder / file_names.TOKENIZER).is_file():
            raise UserError(f"{path} is missing. Restore it from a copy.")
        return cls(shape, dtype, path.read_text(encoding="utf-8"), preprocessing["column"])

    def lengths(self, x: Inputs) -> np.ndarray:
        return (np.asarray(x) != PADDING).sum(1)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.tokenizer)
        except Exception as error:  # The library raises no narrower class.
            raise UserError(f"The {file_names.TOKENIZER} is damaged: {one_line(error)}") from error
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.shape[0])
        return tokenizer

    @functools.cached_property
    def _unknown_id(self) -> int | None:
        """The unknown token's ID, if any. Unigram models store the ID, and others the token."""
        model = json.loads(self.tokenizer)["model"]
        return model.get("unk_id", self._tokenizer.token_to_id(model.get("unk_token") or ""))

    @property
    def pad_id(self) -> int:
        """The ID that other libraries pad with, or `PADDING` if the vocabulary has none."""
        ids = map(self._tokenizer.token_to_id, ("[PAD]", "<pad>"))
        return next((token_id for token_id in ids if token_id is not None), PADDING)

    def truncating_tokenizer(self) -> str:
        """Returns a `tokenizer.json` that truncates texts as this run does."""
        return self._tokenizer.to_str()

    def tokens(self, cells: pa.Array) -> Tokens:
        """Tokenises a column. A missing cell is an empty text.

        Returns:
          The padded `[N, L]` int32 IDs, and the numbers of texts that were truncated, are empty, or are
          mostly unknown tokens.
        """
        check_fits(4 * len(cells) * self.shape[0], f"The tokens of {len(cells):,} texts", "Use fewer rows.")
        ids = np.full((len(cells), *self.shape), PADDING, np.int32)
        truncated = empty = 0
        for start in range(0, len(cells), _BLOCK_ROWS):
            block = [text.strip() for text in as_strings(cells[start : start + _BLOCK_ROWS]).to_pylist()]
            empty += block.count("")
            for row, encoding in enumerate(self._tokenizer.encode_batch(block), start):
                ids[row, : len(encoding)] = encoding.ids
                truncated += 1 if encoding.overflowing else 0
        num_special = self._tokenizer.num_special_tokens_to_add(is_pair=False)  # Such as [CLS] and [SEP].
        num_tokens = np.maximum(self.lengths(ids) - num_special, 0)
        is_mostly_unknown = (ids == self._unknown_id).sum(1) > num_tokens / 2
        return Tokens(ids, truncated, empty, unknown=int(is_mostly_unknown.sum()))

    def describe(self, blocks: Sequence[Tokens], num_texts: int) -> str:
        """Says how many of the texts in `blocks` were truncated, are empty, or are mostly unknown tokens."""
        truncated = sum(block.truncated for block in blocks)
        empty = sum(block.empty for block in blocks)
        ending = f", and {empty:,} are empty" if empty else ""
        message = f"{truncated:,} of {num_texts:,} texts were truncated to {self.shape[0]} tokens{ending}."
        if unknown := sum(block.unknown for block in blocks):
            message += (
                f" {unknown:,} are mostly tokens that the encoder does not know. For other languages, try "
                "--pretrained=sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
            )
        return message

    def as_batch(self, x: object) -> object:
        """A string is a text, and is never opened as a file."""
        return [x] if isinstance(x, str) else x

    def encode(self, source: object, options: EncodeOptions) -> InputBlocks:
        """Tokenises a list of strings, or the text column of a table file or a DataFrame."""
        if isinstance(source, np.ndarray) and source.dtype == np.int32 and source.shape[1:] == self.shape:
            return InputBlocks.from_arrays([source])  # Token IDs already.
        if is_text(source):
            cells = to_column(list(source))  # type: ignore[call-overload]
            table = TableReader("The list of texts", header=[])
            return InputBlocks(table, self._tokenised([(Block.numbered([], len(cells)), cells)], table))
        is_file = isinstance(source, str | os.PathLike) and os.path.exists(os.path.expanduser(source))
        if not is_file and not is_frame(source):
            raise UserError(
                f"This run takes a list of strings, or a DataFrame or table file with the column "
                f"{self.column!r}. It got {repr(source)[:80]}."
            )
        table = open_source(source, options.dialect)
        column = table.column_index(self.column, "The run")  # If it is absent: "The run names ...".
        table.refuse_unreadable([column])
        blocks = ((block, block.columns[column]) for block in table.blocks_with_blanks())
        return InputBlocks(table, self._tokenised(blocks, table))

    def _tokenised(
        self, blocks: Iterable[tuple[Block, pa.Array]], table: TableReader
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """Turns blocks of (a table's raw rows, texts) into smaller blocks of (those rows, token IDs).

        After the last block, it warns of texts that were truncated, are empty, or are mostly unknown tokens.
        """
        counts, num_texts = [], 0
        for block, cells in blocks:
            for start in range(0, len(cells), _BLOCK_ROWS):
                rows = slice(start, start + _BLOCK_ROWS)
                tokens = self.tokens(cells[rows])
                yield Block(block.line_numbers[rows], [column[rows] for column in block.columns]), tokens.ids
                counts.append(tokens._replace(ids=np.empty(0)))  # Keep only the counts, to save memory.
            num_texts += len(cells)
        for note in table.notes:
            warnings.warn(note, stacklevel=2)
        if any(count.truncated or count.empty or count.unknown for count in counts):
            warnings.warn(self.describe(counts, num_texts), stacklevel=2)
