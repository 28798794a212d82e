"""How far a run has come, as a checkpoint holds it."""

import dataclasses
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # It imports JAX, which a plot does without.
    from qfleet.system.tensors import TensorFile


@dataclasses.dataclass
class Counters:
    """Schedules are functions of these, so they need no state."""

    env_steps: int = 0
    episodes: int = 0
    wall_seconds: float = 0.0
    incarnation: int = 0
    metrics_bytes: int = 0
    events_bytes: int | None = None
    first_row_seconds: float | None = None  # Tells this run's metrics from another's.
    reward_range: tuple[float, float] = (0.0, 0.0)
    replay_size: int = 0
    run_id: str = ""
    limiter: dict[str, Any] = dataclasses.field(default_factory=dict)
    faults: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: "TensorFile") -> "Counters":
        stored = checkpoint.about["counters"]
        return cls(**{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored})
