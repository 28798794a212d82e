"""Fast actor-learner DQN, Rainbow and their relatives in JAX, in one process or many.

The public interface is what this module, `qfleet.agents` and `qfleet.losses` list in `__all__`.
"""

from typing import TYPE_CHECKING

try:
    import fcntl  # noqa: F401
except ImportError:
    raise ImportError(
        "qfleet does not run on Windows itself. Install it in WSL, Windows' own Linux: "
        "`wsl --install` sets that up."
    ) from None

from qfleet.errors import InputError, RunError, StopTraining
from qfleet.system.lazy import lazy_attributes
from qfleet.version import VERSION

if TYPE_CHECKING:
    from qfleet import agents, losses
    from qfleet.agents.loop import EnvironmentLoop
    from qfleet.envs.dm import make_environment_spec
    from qfleet.policy.loading import Policy, load
    from qfleet.training import Result, make_program, resume, train
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "agents": "qfleet.agents",
            "losses": "qfleet.losses",
            "EnvironmentLoop": "qfleet.agents.loop",
            "make_environment_spec": "qfleet.envs.dm",
            **dict.fromkeys(["Policy", "load"], "qfleet.policy.loading"),
            **dict.fromkeys(["Result", "make_program", "resume", "train"], "qfleet.training"),
        },
    )

__version__ = VERSION
__all__ = [
    "EnvironmentLoop",
    "InputError",
    "Policy",
    "Result",
    "RunError",
    "StopTraining",
    "agents",
    "load",
    "losses",
    "make_environment_spec",
    "make_program",
    "resume",
    "train",
]


def __dir__() -> list[str]:
    return __all__
