"""The comparison of a batch that a GPU has built with the host's batch of the same jets."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from jettag.data import keys
from jettag.expressions.offsets import expand_ranges

TOLERANCE = 1e-3  # relative and absolute, on standardised features and on momenta in GeV


def check_device_batch(
    device_batch: Mapping[str, Tensor], host_batch: Mapping[str, Tensor], max_mismatch_fraction: float = 0
) -> None:
    """Raise RuntimeError if over `max_mismatch_fraction` of the jets differ in any key of `host_batch`.

    Both batches are packed. `device_batch` may end with padding nodes, which must be zero.
    """
    actual = {key: device_batch[key].cpu().numpy() for key in host_batch}
    expected = {key: tensor.numpy() for key, tensor in host_batch.items()}
    matches = {key: _match_jets(key, actual, expected) for key in expected if expected[key].ndim}
    fraction = 1 - np.all(list(matches.values()), axis=0).mean()
    if fraction > max_mismatch_fraction:
        names = ", ".join(f"`{key}`" for key, mask in matches.items() if not mask.all())
        raise RuntimeError(f"{fraction:.0%} of the jets differ from those of the host, in {names}.")
    for key, values in actual.items():
        if (ptr_key := _find_ptr_key(key)) and values[actual[ptr_key][-1] :].any():
            raise RuntimeError(f"The padding after the last jet is not zero in `{key}`.")


def _find_ptr_key(key: str) -> str | None:
    """Return the key of the offsets if `key` has a row for each node. It may have `keys.MEMBER_PREFIX`."""
    prefix, separator, name = key.rpartition(".")
    return prefix + separator + keys.PTR if name in (keys.P4, keys.SCALARS) else None


def _match_jets(key: str, actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the (jets,) mask of the jets whose values of `key` agree."""
    if key.rpartition(".")[2] == keys.PTR:
        return np.diff(actual[key]) == np.diff(expected[key])
    if not (ptr_key := _find_ptr_key(key)):
        return _match_rows(actual[key], expected[key])
    # A jet with another number of nodes shifts those of all later jets.
    ptr = expected[ptr_key]
    rows = expand_ranges(actual[ptr_key][:-1], np.diff(ptr))
    is_match = _match_rows(actual[key].take(rows, axis=0, mode="clip"), expected[key])
    return np.logical_and.reduceat(is_match, ptr[:-1])


def _match_rows(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    is_close = np.isclose(actual, expected, TOLERANCE, TOLERANCE, equal_nan=True)
    return is_close.reshape(len(expected), -1).all(axis=1)
