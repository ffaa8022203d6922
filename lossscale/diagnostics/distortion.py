"""What a report says of a backward rule that is not linear."""

from typing import NamedTuple


class Distortion(NamedTuple):
    """A backward rule that gives another gradient under a loss scale, even in float32.

    Attributes:
        path: The module that it runs in.
        source: "file:line" of the rule. It is that of the call if the rule is a framework's own, or if a framework
            wraps it inside a `shard_map`.
        call: "file:line" at which its function is called.
        loss_scale: The scale that was tried.
        error: How far that moves the gradient of the parameter that it harms most.
    """

    path: str
    source: str
    call: str
    loss_scale: float
    error: float
