"""A numerical test of equivariance, for any function and group action."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from jettag.errors import JettagError


@torch.no_grad()
def equivariance_error[Input, Element](
    function: Callable[[Input], Tensor],
    x: Input,
    elements: Iterable[Element],
    act_in: Callable[[Element, Input], Input],
    act_out: Callable[[Element, Tensor], Tensor] | None = None,
) -> float:
    """Compute max |f(g·x) − g·f(x)| / max |g·f(x)| for f = `function`, maximised over g in `elements`.

    `act_in(g, x)` and `act_out(g, y)` return transformed copies. `x` may be any object, such as a graph.
    Without `act_out`, the output is tested for invariance. A non-finite output gives NaN or infinity, which
    fails any bound. In float64, an equivariant function has an error of about 1e-14.
    """
    output = function(x)
    errors = []
    for g in elements:
        expected = output if act_out is None else act_out(g, output)
        actual = function(act_in(g, x))
        if actual.shape != expected.shape:  # broadcasting would give a meaningless error
            raise JettagError(
                f"f(g·x) has shape {tuple(actual.shape)}, but g·f(x) has {tuple(expected.shape)}. "
                "Check `act_in` and `act_out`."
            )
        scale = expected.abs().max().clamp_min(torch.finfo(expected.dtype).tiny)
        errors.append((actual - expected).abs().max() / scale)
    if not errors:
        raise JettagError("`elements` contains no group element.")
    return float(torch.stack(errors).max())
