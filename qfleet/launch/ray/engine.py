"""The Ray engine, as the caller's process sees it. That process never imports Ray itself."""

import importlib.util
import os
import re
import site
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from qfleet.config.settings import Config
from qfleet.errors import InputError
from qfleet.launch.hosting import HostedEngine
from qfleet.runs.plans import EnvPlan

REMEDY = 'Install the ray extra: pip install ".[ray]" in a checkout of qfleet.'


class RayJob(NamedTuple):
    """What the host is sent."""

    plan: EnvPlan
    address: str | None
    own_modules: list[str]  # Paths of the user's code that a cluster's workers will lack.


class RayEngine(HostedEngine):
    """Each role as a Ray actor, on a Ray of the run's own or on a cluster. Replay is embedded."""

    tables = ("embedded",)
    takes_address = True
    host_module = "qfleet.launch.ray.host"
    chatter = re.compile(
        r"\.ready failed\. There are infinite retries|PYTHON worker processes have been started"
    )
    restarts_host = False  # The driver dies with the cluster.

    def check_settings(self, config: Config) -> None:
        super().check_settings(config)
        if config.private_network and config.address:
            raise InputError(
                "private_network needs launch=ray with no address, since it would cut the run off "
                "from the cluster. Leave one of them out."
            )

    def require_installed(self, config: Config) -> None:
        if importlib.util.find_spec("ray") is None:
            raise InputError(f"ray is not installed. {REMEDY}")
        super().require_installed(config)

    def require_memory(self, plan: EnvPlan) -> None:
        if not cluster_address(plan.config):  # On a cluster, the learner checks its own node.
            super().require_memory(plan)

    def make_job(self, plan: EnvPlan) -> RayJob:
        address = cluster_address(plan.config)
        if not address:
            return RayJob(plan, None, [])
        _check_cluster(plan, address)
        return RayJob(plan, address, _own_modules())


def cluster_address(config: Config) -> str | None:
    """The address of the cluster that the run joins, or None if it starts a Ray of its own."""
    address = config.address or os.environ.get("RAY_ADDRESS") or _joined_cluster()
    return None if address == "local" else address


def _check_cluster(plan: EnvPlan, address: str) -> None:
    if plan.config.private_network:
        raise InputError(f"private_network would cut this run off from the Ray at {address}.")
    if "://" in address:
        raise InputError(
            f"address is {address}, but the run must be started on a node of the cluster. Use "
            "host:port or auto there, or send the command with `ray job submit`."
        )
    if "runtime_resources" in plan.directory.path.parts:
        raise InputError(
            f"{plan.directory.path} is inside the job's working directory, which Ray deletes. "
            "Give an absolute run_dir."
        )


def _joined_cluster() -> str | None:
    """The cluster of a caller that has run `ray.init` itself."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None


def _own_modules() -> list[str]:
    """Everything imported so far that is neither installed nor sent along with a Ray job."""
    installed = [
        *sysconfig.get_paths().values(),
        *site.getsitepackages(),
        site.getusersitepackages(),
    ]
    installed.remove(sysconfig.get_path("data"))  # The prefix: it may hold the user's home.
    paths = []
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None)
        if spec is None or spec.name != name or "." in name or name in ("qfleet", "__main__"):
            continue
        place = next(iter(spec.submodule_search_locations or [spec.origin]), None)
        if not place:
            continue
        path = Path(place).absolute()
        is_source = path.is_dir() or path.suffix == ".py"
        is_sent = "runtime_resources" in path.parts
        is_installed = "site-packages" in path.parts or any(map(path.is_relative_to, installed))
        if is_source and not (is_sent or is_installed):
            paths.append(str(path))
    return paths
