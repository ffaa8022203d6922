"""The checked settings of an autocast, and what they mean at one place in a program."""

import dataclasses
from typing import Any

import numpy as np

from lossscale._checks import switch_setting
from lossscale._trees import is_narrow
from lossscale.casting.levels import LEVELS, Rules
from lossscale.casting.policy import Policy, get_policy
from lossscale.casting.regions import Region
from lossscale.casting.selectors import Lists


@dataclasses.dataclass(frozen=True)
class Settings:
    policy: Policy
    level: str
    lists: Lists
    enabled: bool
    recompute: bool

    @classmethod
    def of(
        cls,
        policy: Any,
        *,
        level: Any = "O1",
        allow: Any = (),
        deny: Any = (),
        enabled: Any = True,
        recompute: Any = True,
        overrides: Any = None,
    ) -> "Settings":
        if not isinstance(level, str) or level.upper() not in LEVELS:
            raise ValueError(f"Unknown level {level!r}. Use one of {list(LEVELS)}, with the letter O.")
        return cls(
            get_policy(policy),
            level.upper(),
            Lists.of(allow, deny, overrides),
            switch_setting("enabled", enabled),
            switch_setting("recompute", recompute),
        )

    @property
    def compute_dtypes(self) -> set[np.dtype]:
        """The half-precision types in which something may run."""
        if not self.enabled or LEVELS[self.level].usual is Rules.NOTHING:
            return set()
        policies = [self.policy, *(policy for _, policy in self.lists.overrides)]
        return {policy.compute_dtype for policy in policies if is_narrow(policy.compute_dtype)}

    @property
    def narrows(self) -> bool:
        return bool(self.compute_dtypes)

    def policy_in(self, region: Region) -> Policy:
        return region.override or self.policy

    def dtype_in(self, region: Region) -> np.dtype:
        return self.policy_in(region).compute_dtype

    def rules_in(self, region: Region) -> Rules:
        if self.dtype_in(region).itemsize >= 4:
            return Rules.NOTHING
        return LEVELS[self.level].rules_in(region)

    def kernel_dtype_in(self, region: Region) -> np.dtype | None:
        """The type of a `half_precision` function's arguments, or None where it does nothing."""
        return self.dtype_in(region) if self.rules_in(region) else None
