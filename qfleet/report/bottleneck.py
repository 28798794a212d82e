"""Says what held a run's speed down, and what to do about it."""

from typing import Any

from qfleet.config.settings import Config


def bottleneck(config: Config, summary: dict[str, Any]) -> str:
    advice = _advice(config)
    busy = {role: 1 - summary[f"{role}_waiting"] for role in advice}
    role = max(busy, key=busy.__getitem__)
    # Local roles take turns, but for the learner's own thread. Remote ones all run at once.
    is_remote = config.launch in ("ray", "launchpad")
    unexplained = 1 - (busy[role] if is_remote else sum(busy.values()))
    if unexplained > busy[role]:
        return (
            f"Bottleneck: none of the roles, which all wait {1 - busy[role]:.0%} of the time or "
            f"more. It goes to starting up, {'messages (see block_steps), ' * is_remote}"
            "checkpoints (see checkpoint_every) or any on_metrics."
        )
    name = "compiled loop" if (config.launch, role) == ("compiled", "learner") else role
    return f"Bottleneck: the {name}, busy {busy[role]:.0%} of the time. {advice[role]}"


def _advice(config: Config) -> dict[str, str]:
    """For each role that can hold the others up."""
    learner = "Lower samples_per_insert, raise batch_size, or give it an accelerator."
    evaluator = "Raise eval_every, or lower eval_episodes."
    if config.launch == "compiled":  # One program acts and learns, so the two cannot be told apart.
        return {"learner": f"It both acts and learns. {learner}", "evaluator": evaluator}
    if config.launch != "local":
        actors = "Add actors if there are cores for them, or raise envs_per_actor."
        return {"learner": learner, "actors": actors}
    actors = "Step more copies at once or, if each is slow Python, use vectorization=workers."
    if config.vectorization in ("workers", "subprocess"):
        actors = "Give it more cores, or make the environment quicker."
    return {"learner": learner, "actors": actors, "evaluator": evaluator}
