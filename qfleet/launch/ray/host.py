"""The host of a run on Ray, which starts a Ray that keeps to this machine, or joins one."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qfleet.errors import CALLER_VARIABLE, InputError, notify, spell_setting
from qfleet.launch.hosting import Mailbox, serve_caller
from qfleet.launch.ray.engine import REMEDY, RayJob
from qfleet.system.backends import cpu_only

_OWN_RAY = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this binds Ray to the loopback.
    # Under `uv run`, Ray would copy the working directory and install the project for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # With no dashboard nobody reads these, and every worker would keep sending them.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "86400000",  # Its agent surveys every process in each update.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # Lists the logs twice a second, not ten times.
}
# In a partition a server drops the connection of a call that it cannot answer. The caller finds out
# at its next ping, by default after five minutes. Ray's servers allow one ping a minute.
_PINGS = {"RAY_grpc_client_keepalive_time_ms": "65000"}


@contextlib.contextmanager
def _connected(job: RayJob, scratch: Path) -> Iterator[None]:
    """Connects to Ray. It must be the first to import Ray, which reads its variables just once."""
    if not job.address:
        os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
        os.environ.update(_OWN_RAY, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # Silences a warning.
    pings = {name: value for name, value in _PINGS.items() if name not in os.environ}
    os.environ.update(pings)
    try:
        import ray
    except Exception as error:
        raise InputError(
            f"ray is installed but does not import ({type(error).__name__}: {error}). {REMEDY}"
        ) from None
    if job.address:
        _join(ray, job, pings)
    else:
        _start(ray, job, scratch)
    try:
        yield
    finally:
        ray.shutdown()


def _start(ray: Any, job: RayJob, scratch: Path) -> None:
    from ray._private.node import Node  # No public setting leaves out the two processes below.

    # The API server asks cloud metadata addresses where it runs, whatever the settings say.
    # Only the dashboard and job submission need it.
    if hasattr(Node, "start_api_server"):
        Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    else:
        remedy = spell_setting("private_network", True)
        notify(f"This version of Ray may query cloud metadata; {remedy} prevents that.")
    # As `ray start --no-monitor`. One machine needs no autoscaler, and its process keeps growing.
    Node.start_monitor = lambda *_, **__: None  # type: ignore[method-assign]
    ray.init(
        "local",
        num_cpus=job.plan.config.actors + 2,  # It starts a worker for each, ahead of need.
        include_dashboard=False,
        logging_level=logging.ERROR,
        _temp_dir=str(scratch),
    )


def _join(ray: Any, job: RayJob, variables: dict[str, str]) -> None:
    if CALLER_VARIABLE in os.environ:  # A cluster's workers inherit nothing from this process.
        variables = variables | {CALLER_VARIABLE: os.environ[CALLER_VARIABLE]}
    runtime_env = {"env_vars": variables, "py_modules": job.own_modules or None}
    try:
        ray.init(job.address, runtime_env=runtime_env, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(
            f"Cannot join the Ray cluster at {job.address} ({error}). Start the run on one of "
            "its nodes, with RAY_AUTH_MODE and RAY_AUTH_TOKEN set if it uses a token."
        ) from None
    config, cpus = job.plan.config, ray.cluster_resources().get("CPU", 0)
    if config.actors * config.cpus_per_actor > cpus:
        notify(
            f"The cluster's {cpus:g} CPUs have room for {int(cpus / config.cpus_per_actor)} of "
            f"{config.actors} actors. The rest start when nodes join; see cpus_per_actor."
        )


def _run(job: RayJob, mailbox: Mailbox) -> None:
    with _connected(job, mailbox.folder):
        from qfleet.launch.ray.driver import drive

        drive(job, mailbox)


if __name__ == "__main__":
    with cpu_only():  # Reading the job imports the user's modules.
        serve_caller(_run)
