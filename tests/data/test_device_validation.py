"""The comparison of a GPU's batch with the host's."""

from dataclasses import replace

import numpy as np
import pytest

from jettag.data import keys
from jettag.data.batching import build_batch
from jettag.data.device_validation import check_device_batch
from jettag.data.preprocessing import Preprocessing
from tests.data.test_augmentation import generate_jets

JETS = generate_jets(np.full(10, 5))


def build_host_batch(jets=JETS, prefix=""):
    return {prefix + key: tensor for key, tensor in build_batch(jets, Preprocessing()).items()}


@pytest.mark.parametrize("prefix", ["", keys.MEMBER_PREFIX.format(1)])
def test_check_device_batch_dropped_constituent_affects_only_its_jet(prefix):
    shorter = replace(JETS, p4=JETS.p4[1:], offsets=(JETS.offsets - 1).clip(0), features={})
    actual, expected = build_host_batch(shorter, prefix), build_host_batch(JETS, prefix)
    check_device_batch(actual, expected, max_mismatch_fraction=0.15)
    with pytest.raises(RuntimeError, match="10% of the jets differ"):
        check_device_batch(actual, expected)


def test_check_device_batch_errors_that_cancel_within_jet_raise():
    actual = build_host_batch()
    actual[keys.P4][2, 0] += 100
    actual[keys.P4][3, 0] -= 100
    with pytest.raises(RuntimeError, match="in `p4`"):
        check_device_batch(actual, build_host_batch())
