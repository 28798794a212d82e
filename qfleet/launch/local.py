"""Every role in one process, taking turns in a fixed order so that a run repeats."""

import collections
import contextlib

from qfleet.actors.actor import Actor
from qfleet.messages import Listener
from qfleet.replay.opening import open_table
from qfleet.replay.table import Table
from qfleet.runs.plan import Plan
from qfleet.runs.trainer import Trainer
from qfleet.system import interrupts
from qfleet.system.launchpad_extra import reverb_library
from qfleet.system.xla import start_without_async_dispatch


def run(plan: Plan, listener: Listener) -> None:
    if plan.config.replay == "reverb":
        with interrupts.allowed():
            reverb_library()  # If it is broken, that is said before a directory is made.

    start_without_async_dispatch()

    def table() -> Table:
        staging = plan.directory.reverb_staging
        return open_table(plan.config, plan.task.layout, plan.saved_replay, staging)

    with contextlib.ExitStack() as stack:
        trainer = Trainer(plan, table, listener)
        stack.callback(trainer.close)
        with interrupts.allowed():
            evaluator = plan.task.evaluator(trainer.selection.queue)
            stack.callback(evaluator.close)
            actors: collections.deque[Actor] = collections.deque()
            for slot in range(plan.config.actors):
                actor = plan.task.actor(slot, trainer.table, trainer.coordinator, remote=False)
                actors.append(stack.enter_context(contextlib.closing(actor)))
        while not trainer.is_done:
            interrupts.check()
            if actors[0].step(timeout=0):
                actors.rotate(-1)
            trainer.step(timeout=0)
            evaluator.step(timeout=0)
