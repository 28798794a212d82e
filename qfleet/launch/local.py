"""Every role in one process, taking turns in a fixed order so that a run repeats."""

import collections
import contextlib

from qfleet.actors.actor import Actor
from qfleet.envs.stalls import reporting_stalls
from qfleet.launch.launchpad.extra import reverb_library
from qfleet.messages import Listener
from qfleet.runs.own_table import open_own_table
from qfleet.runs.plan import Plan
from qfleet.runs.trainer import Trainer
from qfleet.seeds import derive_seed, own_global_generators
from qfleet.system import interrupts


def run(plan: Plan, listener: Listener) -> None:
    if plan.config.replay == "reverb":
        with interrupts.allowed():
            reverb_library()  # If it is broken, that is said before a directory is made.

    with contextlib.ExitStack() as stack:
        trainer = Trainer(plan, lambda: open_own_table(plan), listener)
        stack.callback(trainer.close)
        task, device, queue = plan.task, trainer.acting_device, trainer.selection.queue
        stack.enter_context(reporting_stalls(plan.config.step_timeout))
        seed = derive_seed(plan.config.seed, "local", trainer.coordinator.incarnation)
        stack.enter_context(own_global_generators(seed))
        with interrupts.allowed():
            evaluator = task.evaluator(queue, device=device) if task.evaluation_copies else None
            if evaluator:
                stack.callback(evaluator.close)
            actors: collections.deque[Actor] = collections.deque()
            for slot in range(plan.config.actors):
                actor = task.actor(
                    slot, trainer.table, trainer.coordinator, remote=False, device=device
                )
                stack.callback(actor.close)
                actors.append(task.with_any_evaluation(actor, queue, device))
        while not trainer.is_done:
            interrupts.check()
            if actors[0].step(timeout=0) or not evaluator:  # Then the first must get its turn.
                actors.rotate(-1)
            trainer.step(timeout=0)
            if evaluator:
                evaluator.step(timeout=0)
