"""Learning-rate schedules, as functions of `progress`, the completed fraction of the run."""

import math

from jettag.config.schema import TrainConfig

WARM_UP_FRACTION = 0.05  # of the cosine schedule


def compute_learning_rate(config: TrainConfig, progress: float) -> float:
    """Return the learning rate of `config.schedule` at `progress`."""
    factors = {
        "lorentznet": _compute_lorentznet_factor(progress),
        "cosine": _compute_cosine_factor(progress),
        "constant": 1.0,
        "steps": config.decay ** sum(progress >= milestone for milestone in config.decay_at),
    }
    return config.learning_rate * factors[config.schedule]


def _compute_lorentznet_factor(progress: float) -> float:
    """Scale LorentzNet's 35 epochs to the run: 4 of warm-up, cosines of 4, 8 and 16, then 3 halvings."""
    epoch = min(int(progress * 35 + 1e-9), 34)
    if epoch < 4:
        return (epoch + 1) / 5
    cosine_epoch = min(epoch, 31)
    period = 2 ** int(math.log2(cosine_epoch))  # a cycle of length T starts at epoch T
    return _anneal_cosine(cosine_epoch / period - 1) / 2 ** (epoch - cosine_epoch)


def _compute_cosine_factor(progress: float) -> float:
    if progress < WARM_UP_FRACTION:
        return 0.01 + 0.99 * progress / WARM_UP_FRACTION
    return _anneal_cosine((progress - WARM_UP_FRACTION) / (1 - WARM_UP_FRACTION))


def _anneal_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
