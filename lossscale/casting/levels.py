"""The levels O1 to O3, each a record of the rules that hold in each kind of region."""

import dataclasses
import enum

from lossscale.casting.regions import Region


class Rules(enum.Enum):
    """What is narrowed in a region."""

    NOTHING = enum.auto()
    MATMULS = enum.auto()
    SAFE_OPERATIONS = enum.auto()
    EVERYTHING = enum.auto()

    @property
    def beyond_matmuls(self) -> bool:
        return self in (Rules.SAFE_OPERATIONS, Rules.EVERYTHING)


@dataclasses.dataclass(frozen=True)
class Level:
    """The rules of one level.

    Attributes:
        usual: The rules where no list has a say.
        allowed: The rules inside an allowed module.
        not_allowed: The rules outside those, if there is an allow list.
        in_norm: The rules inside a normalisation layer that is not itself allowed.
        saturates: A value beyond the compute dtype's range becomes its largest finite one.
    """

    usual: Rules
    allowed: Rules
    not_allowed: Rules
    in_norm: Rules
    saturates: bool = False

    def rules_in(self, region: Region) -> Rules:
        if region.denied or region.decided:
            return Rules.NOTHING
        rules = (self.allowed if region.allowed else self.not_allowed) if region.allow else self.usual
        if rules is Rules.NOTHING or not region.norm:
            return rules
        return Rules.EVERYTHING if region.norm_allowed else self.in_norm


LEVELS = {
    "O0": Level(Rules.NOTHING, Rules.NOTHING, Rules.NOTHING, Rules.NOTHING),
    "O1": Level(Rules.MATMULS, Rules.SAFE_OPERATIONS, Rules.NOTHING, Rules.MATMULS),
    "O2": Level(Rules.SAFE_OPERATIONS, Rules.SAFE_OPERATIONS, Rules.SAFE_OPERATIONS, Rules.MATMULS),
    "O3": Level(Rules.EVERYTHING, Rules.EVERYTHING, Rules.EVERYTHING, Rules.EVERYTHING, saturates=True),
}
