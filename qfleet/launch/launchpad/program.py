"""Builds the `lp.Program` of a run."""

import functools
import os
from typing import Any

from qfleet.launch.launchpad.lifetime import Lifeline, lp
from qfleet.launch.launchpad.nodes import ActorNode, EvaluatorNode, LearnerNode
from qfleet.launch.launchpad.replay_node import ReplayNode
from qfleet.launch.mailbox import Mailbox
from qfleet.runs.plan import Plan


def build_program(plan: Plan, mailbox: Mailbox | None = None) -> Any:
    config, lifeline = plan.config, Lifeline(os.getpid(), mailbox)

    def node(role: type, given: tuple[Any, ...], *handles: Any, **options: Any) -> Any:
        # Launchpad would take apart any nest that it is given, in search of handles.
        make = functools.partial(role, *given, lifeline=lifeline)
        return lp.CourierNode(make, *handles, **options)

    program = lp.Program("qfleet")
    table = (config.max_replay_size, config.priority_exponent, plan.saved_replay)
    replay = program.add_node(ReplayNode(*table, plan.directory, lifeline), label="replay")
    # Each actor may be waiting for a permit and fetching parameters at the same time.
    threads = {"thread_pool_size": 2 * config.actors + 4}
    learner = program.add_node(
        node(LearnerNode, (plan,), replay, courier_kwargs=threads), label="learner"
    )
    program.add_node(node(EvaluatorNode, (plan.task,), learner), label="evaluator")
    for slot in range(config.actors):
        program.add_node(node(ActorNode, (plan.task, slot), replay, learner), label="actor")
    return program
