"""Exact hashes of stored columns. Unlike values that are computed from them, no processor rounds those."""

import hashlib
from collections import defaultdict

import numpy as np

from jettag.expressions.ragged import Column, to_ragged

DIGEST_LENGTH = 16  # hexadecimal digits


class ColumnDigests:
    """A SHA-256 for each column, which does not depend on how its rows are divided into blocks."""

    def __init__(self) -> None:
        # By column name and nesting level: list lengths, and at the last level the values.
        self._hashers: dict[str, dict[int, hashlib._Hash]] = defaultdict(lambda: defaultdict(hashlib.sha256))

    def update(self, name: str, column: Column) -> None:
        """Add the next rows of the column `name`."""
        hashers = self._hashers[name]
        level = 0
        while column.ndim > 1:
            lists = to_ragged(column)
            hashers[level].update(lists.counts.astype(np.int64).data)
            column = lists.values
            level += 1
        values = np.asarray(column)
        if values.dtype.kind in "OSU":
            hashers[level].update("".join(f"{value!r}\0" for value in values.tolist()).encode())
        else:
            hashers[level].update(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)

    def to_dict(self) -> dict[str, str]:
        """Return the digest of each column by its name."""
        digests = {}
        for name, hashers in self._hashers.items():
            content = b"".join(hasher.digest() for hasher in hashers.values())
            digests[name] = hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]
        return digests
