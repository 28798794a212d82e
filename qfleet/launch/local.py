"""The local engine: every role in one process, in a fixed order so that a run repeats."""

import collections
import contextlib
from collections.abc import Hashable, Sequence

from qfleet.actors.actor import Actor
from qfleet.actors.evaluator import EvaluatingActor
from qfleet.agents.registry import recipe_of
from qfleet.config.settings import Config
from qfleet.envs.metering import StepMeter
from qfleet.errors import InputError
from qfleet.launch.engine import EnvEngine
from qfleet.launch.tables import OWN_TABLES, load_table_library, open_learner_table, require_table
from qfleet.launch.trainer import Trainer
from qfleet.messages import Listener
from qfleet.runs.plans import EnvPlan
from qfleet.runs.selection import EVALUATOR
from qfleet.seeds import derive_seed, own_global_generators
from qfleet.system import interrupts


class LocalEngine(EnvEngine):
    """Steps an actor, the trainer and the evaluator in turn, in the caller's thread."""

    tables = OWN_TABLES
    actors_take_turns = True

    def check_settings(self, config: Config) -> None:
        super().check_settings(config)
        if config.replay != self.tables[0] and not recipe_of(config.agent).has_replay:
            raise InputError(
                f"{config.agent} learns from each rollout as soon as it is made, and keeps no "
                f"replay. Leave out replay={config.replay}."
            )

    def require_installed(self, config: Config) -> None:
        require_table(config)

    def run(self, plans: Sequence[EnvPlan], listeners: Sequence[Listener]) -> None:
        [plan], [listener] = plans, listeners
        config, task = plan.config, plan.task

        meters: dict[Hashable, StepMeter] = {}

        def close_trainer() -> None:
            """Counts the very steps of a block or an evaluation that is interrupted, and saves."""
            for holder, meter in meters.items():
                plan.step_account.settle(holder, meter.take())
            plan.step_account.settle(EVALUATOR, 0)  # If an actor was evaluating.
            trainer.close()

        with interrupts.allowed():
            load_table_library(config)
        # Simulators are closed last: that may take longer than a scheduler waits.
        with contextlib.ExitStack() as simulators, contextlib.ExitStack() as stack:
            trainer = Trainer(plan, lambda: open_learner_table(plan), listener)
            stack.callback(close_trainer)
            device, queue = trainer.acting_device, trainer.selection.queue
            seed = derive_seed(config.seed, "local", plan.counters.incarnation)
            simulators.enter_context(own_global_generators(seed))
            evaluator = None
            actors: collections.deque[Actor | EvaluatingActor] = collections.deque()
            with interrupts.allowed():
                if task.evaluation_copies:
                    evaluator = task.evaluator(queue, device=device)
                    simulators.callback(evaluator.close)
                    meters[EVALUATOR] = evaluator.meter
                for slot in range(config.actors):
                    actor = task.actor(
                        slot, trainer.table, trainer.coordinator, remote=False, device=device
                    )
                    simulators.callback(actor.close)
                    meters[slot] = actor.envs.meter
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
