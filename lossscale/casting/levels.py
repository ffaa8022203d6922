"""The levels O0 to O3, each a record of the rules that hold in each kind of region."""

import dataclasses
import enum

from lossscale.casting._trace.regions import Region


class Rules(enum.IntEnum):
    """What is narrowed in a region. Each includes those before it."""

    NOTHING = 0
    MATMULS = 1
    ACTIVATIONS = 2  # are stored in the compute dtype; arithmetic between matmuls stays float32
    EVERYTHING = 3


@dataclasses.dataclass(frozen=True)
class Level:
    """The rules of one level.

    Attributes:
        usual: The rules where there is no allow list.
        allowed: The rules inside an allowed module.
        not_allowed: The rules outside those, if there is an allow list.
        wide_bfloat16_logits: Attention logits are float32 in bfloat16 too, where only their precision is at stake.
        saturates: A value beyond the compute dtype's range becomes its largest finite one.
    """

    usual: Rules
    allowed: Rules
    not_allowed: Rules
    wide_bfloat16_logits: bool = False
    saturates: bool = False

    def rules_in(self, region: Region) -> Rules:
        if region.denied or region.decided:
            return Rules.NOTHING
        if not region.lists.allow:
            return self.usual
        if region.norm and region.norm_allowed:
            return Rules.EVERYTHING
        if region.allowed:
            return self.allowed
        return self.usual if region.override else self.not_allowed


LEVELS = {
    "O0": Level(Rules.NOTHING, Rules.NOTHING, Rules.NOTHING),
    "O1": Level(Rules.MATMULS, Rules.ACTIVATIONS, Rules.NOTHING, wide_bfloat16_logits=True),
    "O2": Level(Rules.ACTIVATIONS, Rules.ACTIVATIONS, Rules.ACTIVATIONS),
    "O3": Level(Rules.EVERYTHING, Rules.EVERYTHING, Rules.EVERYTHING, saturates=True),
}
