"""The Launchpad engine, and `make_program`, which gives its program to the user to launch."""

import atexit
import dataclasses
import functools
import os
import re
from typing import Any

from qfleet.config.layers import new_config
from qfleet.config.settings import Config
from qfleet.errors import InputError, concealing_errors, notify
from qfleet.launch.hosting import HostedEngine
from qfleet.launch.isolation import private_folder
from qfleet.launch.launchpad import extra
from qfleet.launch.launchpad.program import Deferred, ProgramJob, build_program
from qfleet.launch.launchpad.reverb.server import (
    saved_shards,
    shard_config,
    shard_folder,
    usable_reverb_save,
)
from qfleet.launch.planner import plan_new
from qfleet.runs.plans import EnvPlan
from qfleet.system.backends import cpu_only, start_without_async_dispatch


class LaunchpadEngine(HostedEngine):
    """Each role as a forked node of a Launchpad program on this machine. Replay is on Reverb."""

    tables = ("reverb",)
    host_module = "qfleet.launch.launchpad.host"
    chatter = re.compile(r"^\[(reverb/cc|courier)/(?!.*Check failed)")
    restarts_host = True

    def require_installed(self, config: Config) -> None:
        extra.require_installed("launchpad", "reverb")
        super().require_installed(config)

    def prepare(self, plan: EnvPlan) -> EnvPlan:
        """Checks each saved shard here, where the user hears of it. Its node opens it later."""
        self.require_memory(plan)
        if not plan.may_have_saved_replay:
            return plan
        root, shards = plan.directory.checkpoints, _shards(plan)
        if shards == 1:
            saved = usable_reverb_save(root, plan.config, plan.run_id)
            return dataclasses.replace(plan, saved_replay=saved)
        config = shard_config(plan.config, shards)
        for index in range(shards):
            say = functools.partial(_say_of_shard, index)
            usable_reverb_save(shard_folder(root, index, shards), config, plan.run_id, say)
        return plan

    def make_job(self, plan: EnvPlan) -> ProgramJob:
        return ProgramJob(
            Deferred(plan),
            Deferred(plan.task),
            str(plan.directory.path),
            plan.config.actors,
            _shards(plan),
            plan.config.max_restarts,
        )


def make_program(preset: str | os.PathLike[str] | None = None, **settings: Any) -> Any:
    """The `lp.Program` that `train(..., launch="launchpad")` runs, for your own `lp.launch`."""
    settings = {"launch": "launchpad", **settings}
    config = new_config(preset, settings)
    if config.launch != "launchpad" or config.private_network:
        raise InputError("make_program launches nothing. Leave out launch and private_network.")
    engine = LaunchpadEngine()
    extra.import_launchpad_module("reverb")
    lp = extra.import_launchpad_module("launchpad")
    start_without_async_dispatch()
    with concealing_errors(), cpu_only():
        plan = plan_new(preset, settings)
        assert isinstance(plan, EnvPlan)  # The planner refuses a log on this engine.
        plan = engine.prepare(plan)
    extra.export_libpython()
    sockets = private_folder()
    atexit.register(sockets.cleanup)
    return build_program(engine.make_job(plan), sockets.name, lp.ReverbNode)


def _shards(plan: EnvPlan) -> int:
    """How many replay nodes the program has: as many as the run last saved."""
    return saved_shards(plan.directory.checkpoints) if plan.may_have_saved_replay else 1


def _say_of_shard(index: int, text: str) -> None:
    notify(f"Shard {index}: {text}")
