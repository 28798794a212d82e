"""The local engine: every role in one process, in a fixed order so that a run repeats."""

import collections
import contextlib
from collections.abc import Sequence

from qfleet.actors.actor import Actor
from qfleet.actors.evaluator import EvaluatingActor
from qfleet.config.settings import Config
from qfleet.launch import tables
from qfleet.launch.engine import EnvEngine
from qfleet.launch.trainer import Trainer
from qfleet.messages import Listener
from qfleet.runs.plans import EnvPlan
from qfleet.seeds import derive_seed, own_global_generators
from qfleet.system import interrupts


class LocalEngine(EnvEngine):
    """Steps an actor, the trainer and the evaluator in turn, in the caller's thread."""

    tables = ("embedded", "reverb")
    actors_take_turns = True

    def require_installed(self, config: Config) -> None:
        tables.require_table(config)

    def run(self, plans: Sequence[EnvPlan], listeners: Sequence[Listener]) -> None:
        [plan], [listener] = plans, listeners
        config, task = plan.config, plan.task
        with interrupts.allowed():
            tables.load_table_library(config)
        with contextlib.ExitStack() as stack:
            trainer = Trainer(plan, lambda: tables.open_learner_table(plan), listener)
            stack.callback(trainer.close)
            device, queue = trainer.acting_device, trainer.selection.queue
            seed = derive_seed(config.seed, "local", plan.counters.incarnation)
            stack.enter_context(own_global_generators(seed))
            evaluator = None
            actors: collections.deque[Actor | EvaluatingActor] = collections.deque()
            with interrupts.allowed():
                if task.evaluation_copies:
                    evaluator = task.evaluator(queue, device=device)
                    stack.callback(evaluator.close)
                for slot in range(config.actors):
                    actor = task.actor(
                        slot, trainer.table, trainer.coordinator, remote=False, device=device
                    )
                    stack.callback(actor.close)
                    actors.append(task.actor_role(actor, queue, device))
            while not trainer.is_done:
                interrupts.check()
                has_acted = actors[0].step(timeout=0)
                # With no evaluator the first actor evaluates, so its turn must always come round.
                if has_acted or evaluator is None:
                    actors.rotate(-1)
                trainer.step(timeout=0)
                if evaluator:
                    evaluator.step(timeout=0)
