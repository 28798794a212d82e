"""Makes the roles that step environments. Launchers supply only the handles."""

from qfleet.actors.actor import Actor
from qfleet.actors.evaluator import Evaluator
from qfleet.agents.assemble import run_algorithm
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.source import EnvSource
from qfleet.envs.spec import Spec
from qfleet.messages import ActorLink, EvaluatorLink
from qfleet.replay.table import Table
from qfleet.runs.plan import Plan
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config


def make_actor(plan: Plan, table: Table, coordinator: ActorLink, remote: bool) -> Actor:
    algorithm = run_algorithm(plan.config, plan.spec)
    return Actor(plan.config, algorithm, plan.make_envs, table, coordinator, remote)


def make_evaluator(plan: Plan, queue: EvaluatorLink) -> Evaluator:
    algorithm = run_algorithm(plan.config, plan.spec)
    envs = evaluation_envs(plan.config, plan.source, plan.spec)
    return Evaluator(plan.config, algorithm, envs, queue)


def evaluation_envs(config: Config, source: EnvSource, spec: Spec) -> BatchedEnv:
    """No more than the actors have, in rounds of equal size, so few are stepped for nothing."""
    rounds = -(-config.eval_episodes // (config.actors * config.envs_per_actor))
    count = -(-config.eval_episodes // rounds)
    return source.make_batched(
        spec, count, config.vectorization, derive_seed(config.seed, "evaluator")
    )
