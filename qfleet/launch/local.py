"""Every role in one process, taking turns in a fixed order so that a run repeats."""

import collections
import contextlib

from qfleet.actors.actor import Actor
from qfleet.messages import Listener
from qfleet.runs.own_table import open_own_table
from qfleet.runs.plan import Plan
from qfleet.runs.trainer import Trainer
from qfleet.system import interrupts
from qfleet.system.launchpad_extra import reverb_library


def run(plan: Plan, listener: Listener) -> None:
    if plan.config.replay == "reverb":
        with interrupts.allowed():
            reverb_library()  # If it is broken, that is said before a directory is made.

    with contextlib.ExitStack() as stack:
        trainer = Trainer(plan, lambda: open_own_table(plan), listener)
        stack.callback(trainer.close)
        task, device = plan.task, trainer.acting_device
        with interrupts.allowed():
            evaluator = task.evaluator(trainer.selection.queue, device=device)
            stack.callback(evaluator.close)
            actors: collections.deque[Actor] = collections.deque()
            for slot in range(plan.config.actors):
                actor = task.actor(
                    slot, trainer.table, trainer.coordinator, remote=False, device=device
                )
                actors.append(stack.enter_context(contextlib.closing(actor)))
        while not trainer.is_done:
            interrupts.check()
            if actors[0].step(timeout=0):
                actors.rotate(-1)
            trainer.step(timeout=0)
            evaluator.step(timeout=0)
