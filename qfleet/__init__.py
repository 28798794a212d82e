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
    from qfleet.api import compare, evaluate, export, plot, report, resume, train, tune
    from qfleet.envs.adapters.dm import make_environment_spec
    from qfleet.envs.simulation import simulation
    from qfleet.launch.acme import EnvironmentLoop
    from qfleet.launch.launchpad.engine import make_program
    from qfleet.policy.loading import Policy, load
    from qfleet.result import Result
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "agents": "qfleet.agents",
            "losses": "qfleet.losses",
            "simulation": "qfleet.envs.simulation",
            "EnvironmentLoop": "qfleet.launch.acme",
            "make_environment_spec": "qfleet.envs.adapters.dm",
            "Policy": "qfleet.policy.loading",
            "load": "qfleet.policy.loading",
            "Result": "qfleet.result",
            "make_program": "qfleet.launch.launchpad.engine",
            # No module of this package may have a function's name: its import would replace that.
            "compare": "qfleet.api",
            "evaluate": "qfleet.api",
            "export": "qfleet.api",
            "plot": "qfleet.api",
            "report": "qfleet.api",
            "resume": "qfleet.api",
            "train": "qfleet.api",
            "tune": "qfleet.api",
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
    "compare",
    "evaluate",
    "export",
    "load",
    "losses",
    "make_environment_spec",
    "make_program",
    "plot",
    "report",
    "resume",
    "simulation",
    "train",
    "tune",
]


def __dir__() -> list[str]:
    return __all__
