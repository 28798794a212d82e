"""`Allowance`, which shares out the simulator's steps that a run may take beside training.

Steps stand in for time, so that a run repeats. The ending comes first, since the summary rests on
it: evaluations during training get only what it can spare.
"""

import math

from qfleet.actors.scores import LONGEST_WAIT, LONGEST_WINDOW
from qfleet.config.settings import Config
from qfleet.envs.metering import StepAccount
from qfleet.messages import Quota

_FOR_THE_SEARCH = 0.25  # Of the whole allowance.
_FOR_THE_CURVE, _FOR_THE_CURVE_WITH_A_RULE = 0.45, 0.3  # Of what the checks and the search leave.
_MOST_FOR_A_LATE_END = 0.7  # Of the whole, in case training's first episodes are yet to end.
# Of what is left when the ending begins.
_FOR_A_CANDIDATE, _FOR_THE_INCUMBENT = 0.15, 0.25
_FOR_RANDOM_PLAY, _FOR_RANDOM_PLAY_WITH_A_RULE = 0.25, 0.12
# With limits: the curve's share, then that of all the calibration, and then that of the score.
_FOR_THE_CURVE_WITH_LIMITS, _FOR_CALIBRATION = 0.12, 0.45
_FOR_A_LIMITED_SCORE, _FOR_A_LIMITED_SCORE_WITH_A_RULE = 0.93, 0.7

# An evaluation during training waits until it can have so many episodes, or so much of the curve.
_USUAL_EPISODES, _USUAL_SHARE = 10, 0.05
_FEW_EPISODES, _FEW_AT_RANDOM = 6, 2  # The ending needs these, or all that there is.
# In a task with no end: the steps from each start, and how many starts a final score has.
_BRIEF_WINDOW, _SHORT_WINDOW = 50, 100
_FEWEST_STARTS, _USUAL_STARTS = 3, 20


def steps_kept_for_the_end(config: Config) -> int:
    """The part of a cap that acting leaves alone, however many steps faults have cost it."""
    return config.steps_beside_training() // 4 if config.max_simulator_steps else 0


class Allowance:
    """Gives each evaluation its `Quota`.

    What the user asks by `eval_every` and `eval_episodes` may exceed the allowance, and so may the
    first episode of the policy's final score, and of the rule's. Nothing exceeds a cap.

    `steps` is how far training has come, and `length` the usual steps of an episode, or None if the
    task has no end. `copies` is the fewest that an evaluation can step at once.
    """

    def __init__(self, config: Config, account: StepAccount, copies: int, step_cost: int) -> None:
        self._config = config
        self._account = account
        self._copies = copies
        self._total = config.steps_beside_training(step_cost)
        self._players = 1 if config.rule is None else 2
        self._for_the_curve: float | None = None  # What is left of that share.
        self._curve_window = self._usual_steps = 0
        self._has_begun = False

    @property
    def search_steps(self) -> int:
        """The steps after which a task is taken to have no end, if no episode has ended."""
        return max(1, min(int(_FOR_THE_SEARCH * self._total), LONGEST_WAIT))

    @property
    def is_cap_spent(self) -> bool:
        """Whether a cap leaves no room for another block."""
        config = self._config
        block = config.envs_per_actor * config.block_steps
        return self._account.left < steps_kept_for_the_end(config) + block

    def search(self, steps: int) -> Quota:
        return Quota(most_steps=max(1, min(self.search_steps, self._left(steps) // 2)))

    def curve(
        self, steps: int, since: int, length: float | None, period: int, is_demanded: bool
    ) -> Quota | None:
        """For an evaluation during training, or None if it must wait. The last was at `since`."""
        config = self._config
        if self._for_the_curve is None:
            self._for_the_curve = self._plan_curve(steps, period)
        episodes = config.eval_episodes or 1
        least = (length or self._curve_window or _BRIEF_WINDOW) * max(episodes, self._copies)
        for_the_end = self._needed_to_end(length)
        available = min(self._for_the_curve, self._left(steps) - for_the_end)
        spare = available * (steps - since) / max(1, config.steps - since)
        if is_demanded:
            most = self._left_of_cap(steps) - max(for_the_end, self._total / 2)
            is_affordable = most >= least
        else:
            most, usual = available, min(self._usual_steps, _USUAL_EPISODES * least / episodes)
            is_affordable = spare >= max(least, usual)
        if not is_affordable:
            return None
        if not (self._has_begun or config.eval_episodes) and available >= 4 * least:
            episodes = 2  # Side by side they rule out lockstep, so later ones need not play alone.
        return Quota(episodes, self._unless_fixed(spare), most, self._curve_window)

    def confirmation(self, steps: int, curve: Quota, length: float | None) -> Quota:
        """For the fresh episodes that must also reach `stop_at_return`."""
        wanted = max(2 * curve.spare_steps, _USUAL_EPISODES * (length or _SHORT_WINDOW))
        spare = min(wanted, self.ending(steps, has_finished=False))
        episodes = self._config.eval_episodes or 1
        return Quota(episodes, spare, max(curve.most_steps, spare), curve.window)

    def charge_curve(self, steps: int) -> None:
        assert self._for_the_curve is not None
        self._for_the_curve -= steps
        self._has_begun = True

    def ending(self, steps: int, has_finished: bool) -> float:
        """The steps for all of the ending. A run that stops early leaves some for a resume."""
        share = 1 if has_finished else min(0.5, 3 * steps / self._config.steps)
        least = steps_kept_for_the_end(self._config) if has_finished else 0
        left = self._total - self._spent_beside_training(steps)
        return max(0, min(max(share * left, least), self._account.left))

    def candidate(self, room: float, length: float | None, is_incumbent: bool) -> Quota | None:
        """For an evaluation that chooses the policy, or None if the score needs the room."""
        episodes = self._config.eval_episodes or 1
        spare = room * (_FOR_THE_INCUMBENT if is_incumbent else _FOR_A_CANDIDATE)
        window = self._curve_window or self._window(spare)
        least = (length or window or _BRIEF_WINDOW) * max(episodes, self._copies)
        most = self._account.left / 5 if self._config.eval_episodes else room / 4
        if most < least:
            return None
        return Quota(episodes, self._unless_fixed(max(spare, least)), most, window)

    def calibration(self, room: float, rounds: int, length: float | None) -> tuple[Quota, int]:
        """For each round that sets the limits' prices, and how many of the `rounds` fit."""
        steps = _FOR_CALIBRATION * room
        least = 2 * (length or _BRIEF_WINDOW) * self._copies
        rounds = min(rounds, int(steps / least))
        spare = steps / max(1, rounds)
        window = int(min(max(_BRIEF_WINDOW, spare / _USUAL_EPISODES), LONGEST_WINDOW))
        return Quota(2, spare, min(2 * spare, self._account.left), window, (), False), rounds

    def can_repeat(self, steps: float) -> bool:
        """Whether a cap, if there is one, leaves room for so many."""
        return self._account.left >= steps

    def score(self, room: float, longest: float) -> Quota:
        """For the policy's final score. `longest` is of the episodes so far."""
        config = self._config
        for_random = _FOR_RANDOM_PLAY if config.rule is None else _FOR_RANDOM_PLAY_WITH_A_RULE
        spare = (1 - for_random) * room / self._players
        most = self._account.left / self._players
        if config.limits:  # The rule plays only some of these episodes.
            share = (
                _FOR_A_LIMITED_SCORE if config.rule is None else _FOR_A_LIMITED_SCORE_WITH_A_RULE
            )
            spare, most = share * room, share * self._account.left
        if config.eval_episodes:
            most *= 1 - for_random
        elif self._account.cap and (longest or not config.eval_max_steps):
            # All that is held is lost if the evaluator dies.
            most = min(most, max(spare, 3 * longest * self._copies, self._copies))
        episodes, window = config.eval_episodes or 1, self._window(spare)
        stops_when_sure = config.rule is None and not (config.limits or config.measures)
        return Quota(episodes, self._unless_fixed(spare), most, window, (), stops_when_sure)

    def rule(self, room: float, policys: Quota, places: list[int]) -> Quota:
        """For the rule to play the episodes that the policy has."""
        spare = self._unless_fixed(room * (1 - _FOR_RANDOM_PLAY if self._config.limits else 1))
        return policys._replace(spare_steps=spare, most_steps=self._account.left, places=places)

    def random_play(
        self, steps: int, room: float, policys: Quota, length: float | None
    ) -> Quota | None:
        """For the baseline, which gets what is left. None if that holds no episode."""
        is_overdrawn = self._spent_beside_training(steps) > self._total
        if self._config.eval_episodes or is_overdrawn:  # Then it is no dearer than the rest.
            spare = policys.spare_steps / 3
            quota = Quota(policys.episodes, spare, self._account.left, policys.window)
        else:
            window = min(policys.window, int(room) // max(_FEW_AT_RANDOM, self._copies))
            quota = Quota(1, room, room, max(1, window))
        return quota if quota.most_steps >= (length or 1) * self._copies else None

    def _plan_curve(self, steps: int, period: int) -> float:
        """Sizes the evaluations during training, and gives the steps for them all."""
        share = _FOR_THE_CURVE if self._config.rule is None else _FOR_THE_CURVE_WITH_A_RULE
        share = _FOR_THE_CURVE_WITH_LIMITS if self._config.limits else share
        total = share * max(0, self._left(steps))
        self._usual_steps = int(_USUAL_SHARE * total)
        if not self._has_usual_windows:
            window = total * period / self._config.steps / _USUAL_EPISODES
            self._curve_window = int(min(max(window, _BRIEF_WINDOW), LONGEST_WINDOW))
        return total

    @property
    def _has_usual_windows(self) -> bool:
        """Whether the user's number of starts is played as in `eval`, whatever that costs."""
        return bool(self._config.eval_episodes and not self._account.cap)

    def _window(self, steps: float) -> int:
        """The steps from each start in a task with no end, for an evaluation of so many."""
        if self._has_usual_windows:
            return 0
        starts = max(self._copies, self._config.eval_episodes or 1)
        short = min(_SHORT_WINDOW, steps / max(_FEWEST_STARTS, starts))
        return max(1, int(min(max(short, steps / max(_USUAL_STARTS, starts)), LONGEST_WINDOW)))

    def _needed_to_end(self, length: float | None) -> float:
        config = self._config
        episodes = self._players * (config.eval_episodes or _FEW_EPISODES) + _FEW_AT_RANDOM
        if length:
            return episodes * length
        longest_unseen = config.steps / (config.actors * config.envs_per_actor)
        return max(
            episodes * _SHORT_WINDOW, min(longest_unseen, _MOST_FOR_A_LATE_END * self._total)
        )

    def _unless_fixed(self, spare: float) -> float:
        return 0 if self._config.eval_episodes else max(1, spare)

    def _spent_beside_training(self, steps: int) -> int:
        """Steps past the budget, and those that faults have cost, are among them."""
        acting = min(steps, self._config.steps) if self._config.data is None else 0
        return self._account.spent - acting

    def _left(self, steps: int) -> float:
        return min(self._total - self._spent_beside_training(steps), self._left_of_cap(steps))

    def _left_of_cap(self, steps: int) -> float:
        """What training will leave of it."""
        to_come = max(0, self._config.steps - steps) if self._config.data is None else 0
        return self._account.left - to_come if self._account.cap else math.inf
