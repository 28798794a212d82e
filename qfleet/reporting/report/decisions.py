"""What a report explains: some decisions of a policy beside its rule's, in play or on a log."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import numpy as np

from qfleet.actors.carry import Arrays
from qfleet.actors.following import RuleForward
from qfleet.actors.forward import Choose, Forward
from qfleet.actors.greedy import GreedyForward, play_greedily
from qfleet.actors.loop import ActingLoop
from qfleet.config import trust
from qfleet.config.layers import stored_config
from qfleet.envs.batched import BatchedEnv, joined
from qfleet.envs.rules import NOT_ASKED, RULE_ACTION, rule_of
from qfleet.envs.spec import Spec
from qfleet.errors import InputError
from qfleet.logs.batches import LogFrames
from qfleet.logs.reading import read_log_for
from qfleet.logs.rule_choices import rule_choices
from qfleet.logs.table_layout import TableLayout
from qfleet.policy.evaluation import GivenRun, SavedRun
from qfleet.seeds import derive_seed, own_global_generators

_DECISIONS, _MOST_NUMBERS = 4000, 2**23  # The second bounds a sample of large observations.
_LONGEST_EPISODE = 2000  # Steps of each copy that the sample may span.
_STEPS_SHOWN = 200


class ShownEpisode(NamedTuple):
    """The start of an episode."""

    actions: np.ndarray
    rewards: np.ndarray


class DecisionSample(NamedTuple):
    """What a policy was shown at some decisions, and how to ask it again."""

    spec: Spec
    frames: Arrays
    choose: Choose
    reward_scale: float
    of_rule: np.ndarray | None  # The rule's action at each.
    episodes: dict[str, ShownEpisode]  # From one seed, by player.


def decisions_in_play(run: SavedRun) -> DecisionSample:
    """Decisions that the policy meets in its own greedy play, spread over whole episodes."""
    task, config = run.task, run.task.config
    seed, choose = derive_seed(config.seed, "report"), functools.partial(run.forward, run.params)
    players: dict[str, GreedyForward] = {"Policy": run.forward}
    if config.rule is not None:
        players["Rule"] = RuleForward(task.spec)
    with contextlib.closing(task.evaluation_envs()) as envs:
        episodes = {name: _episode(x, run, envs, seed) for name, x in players.items()}
        with own_global_generators(seed):
            inputs = run.forward.behaviour.inputs.for_greedy_play()
            loop = ActingLoop(envs, choose, inputs, seed, "the report")
            kept = max(1, _affordable(loop.carry.shown, envs.count) // envs.count)
            span = max(kept, min(_LONGEST_EPISODE, round(run.horizon.longest)))
            chosen, parts = set(np.linspace(0, span - 1, kept, dtype=int).tolist()), []
            for time in range(span):
                shown = loop.carry.shown
                taken = loop.step().step.taken
                if time in chosen:
                    parts.append({name: x[taken] for name, x in shown.items()})
    frames, of_rule = joined(parts), None
    if RULE_ACTION in frames:
        of_rule = frames.pop(RULE_ACTION)[:, -1]
        was_asked = (of_rule != NOT_ASKED).reshape(len(of_rule), -1).all(axis=1)
        frames, of_rule = {name: x[was_asked] for name, x in frames.items()}, of_rule[was_asked]
    episodes = {} if task.spec.players else episodes
    return DecisionSample(task.spec, frames, choose, config.reward_scale, of_rule, episodes)


def decisions_on_log(run: GivenRun) -> DecisionSample:
    """The decisions that the policy would have made in some episodes of its run's log."""
    given = dict(run.objects)
    stored = run.directory.agreed_config(given, (*trust.OF_A_POLICY, "rule"))
    config, saved = stored_config(stored, given), run.read_policy()
    algorithm = saved.algorithm(config.torso if config.has_own_torso else None, config.agent)
    if algorithm.state_shape:
        raise InputError("The choices of a policy with memory cannot be read from single rows.")
    log = read_log_for(saved.spec, config.data, TableLayout.of(config), trusts_order=True)
    log = log.at_most(_affordable(log.observations, log.starts[-1]), np.arange(len(log)))
    rows, asked = np.flatnonzero(log.is_step()), rule_of(config)
    inputs = algorithm.inputs.for_greedy_play()
    frames = LogFrames(log, inputs).at(rows, rows - log.times()[rows])
    forward = Forward(algorithm)
    choose = functools.partial(forward, forward.place(saved.params(algorithm)))
    of_rule = rule_choices(asked, log)[rows] if asked else None
    return DecisionSample(log.spec, frames, choose, config.reward_scale, of_rule, {})


def _affordable(frames: Arrays, count: int) -> int:
    """How many decisions to keep, given the arrays of `count` of them."""
    size = sum(x.size for x in frames.values()) / count
    return int(min(_DECISIONS, max(100, _MOST_NUMBERS / size)))


def _episode(forward: GreedyForward, run: SavedRun, envs: BatchedEnv, seed: int) -> ShownEpisode:
    actions, rewards = [], []
    with own_global_generators(seed):
        _, moves = play_greedily(forward, run.params, envs, run.task.config, seed)
        envs.rest(np.arange(envs.count) > 0)
        for move in itertools.islice(moves, _STEPS_SHOWN):
            actions.append(move.actions[0])
            rewards.append(move.step.reward[0])
            if move.step.ended[0]:
                break
    return ShownEpisode(np.array(actions), np.array(rewards))
