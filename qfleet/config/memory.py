"""The settings of agents that remember."""

import dataclasses
from typing import Literal

from qfleet.config.declare import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemorySettings(Settings):
    """Memory"""

    memory: Literal["none", "lstm", "gru", "lru"] = setting(
        "none", "A recurrent cell between torso and head. lru is a linear one.", fixed=True
    )
    memory_size: int = setting(64, "Units in that cell.", at_least=1, at_most=10**4, fixed=True)
    sequence_length: int = setting(
        128,
        "Steps that are trained together. Each sequence overlaps the next by half.",
        at_least=2,
        at_most=10**4,
        fixed=True,
    )
    burn_in: int = setting(
        8,
        "Steps before those, which only refresh the stored state.",
        at_least=0,
        at_most=10**4,
        fixed=True,
    )
