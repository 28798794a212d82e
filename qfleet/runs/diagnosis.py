"""Diagnoses: what has gone wrong with learning, and which setting to try."""

import math
from typing import Any

import numpy as np

from qfleet.actors.scores import Score, shown
from qfleet.agents.registry import AGENTS, tagged
from qfleet.config.settings import Config
from qfleet.errors import RunError, notify, spell_command
from qfleet.losses.returns import learned_reward
from qfleet.messages import Row
from qfleet.runs.selection import Outcome

_NO_UPDATE, _LIMIT_MISSED = "no_update", "limit_missed"
_UPDATES_TO_SETTLE = 500  # Until then values may be what the first weights made them.
_ROWS_OUT_OF_BOUNDS = 3
_FEW_EPISODES = 5
_LOST_IN_A_COLLAPSE = 0.5  # Of the lead over random play.
_TO_EXPLORE = "novelty_bonus=1, agent=boot-dqn, ez_greedy or exploration_hold=10"


class Diagnosis:
    """Looks at a run's rows and final scores for signs of trouble, and says each finding once.

    A `reward_range` is that of all the rewards so far, and holds 0.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._rows_out_of_bounds = 0
        self.findings: list[str] = []
        self.advice: list[str] = []  # What was said of each.

    def check_row(self, row: Row, reward_range: tuple[float, float]) -> None:
        if not any(reward_range):
            if row["env_steps"] >= max(self._config.steps / 2, 10_000):
                self._say_no_reward(row)
        elif "value" in row and row["learner_steps"] >= _UPDATES_TO_SETTLE:
            self._check_values(row["value"], reward_range)

    def check_end(self, totals: Row, reward_range: tuple[float, float], outcome: Outcome) -> None:
        config = self._config
        if not totals["learner_steps"]:
            sequences = " sequence_length, envs_per_actor," if config.has_memory else ""
            self._say(
                _NO_UPDATE,
                f"No update was made in {totals['env_steps']:,} steps, so nothing was learned. "
                f"Raise steps or samples_per_insert, or lower{sequences} min_replay_size "
                f"({config.min_replay_size:,}) or batch_size ({config.batch_size:,}).",
            )
        elif not any(reward_range):
            self._say_no_reward(totals)
        # There may have been no steps left to score them. Rivals' mean return says nothing, and
        # nor does a return that is earned in breach of a limit.
        elif outcome.kept and outcome.random and not (config.own_rewards or config.limits):
            self._check_scores(outcome.kept, outcome.last or outcome.kept, outcome.random)

    def check_limits(self, outcome: Outcome) -> None:
        for name, verdict in outcome.watched.get("limits", {}).items():
            if verdict["miss"] is None:
                self._say(
                    _LIMIT_MISSED,
                    f"The limit {name} could not be checked, for lack of episodes or of anything "
                    "to divide by. Try more steps.",
                )
            elif not verdict["is_kept"]:
                self._say(
                    _LIMIT_MISSED,
                    f"No policy was found that keeps {name}: the saved one misses it by "
                    f"{shown(verdict['miss'])}. Loosen the limit or, if you know that it can be "
                    "kept, try more steps.",
                )

    def _check_scores(self, kept: Score, last: Score, random: Score) -> None:
        lost, lead = kept.mean - last.mean, kept.mean - random.mean
        has_few = any(x.margin and x.episodes < _FEW_EPISODES for x in (kept, random))
        if self._is_stuck(kept, random):
            self._say_stuck(kept)
        elif math.isinf(kept.margin):  # One episode says nothing of its noise.
            pass
        elif not kept.is_surely_above(random):
            if not (has_few and lead > 0):  # Or the intervals are too wide to show any lead.
                self._say_no_better(kept, random)
        elif kept.is_surely_above(last) and lost > _LOST_IN_A_COLLAPSE * lead:
            self._say(
                "collapse",
                f"Learning collapsed: the last policy scores {shown(last.mean)}, where an earlier "
                f"one, which is kept, scores {shown(kept.mean)}. {self._steadier()}",
            )

    def _check_values(self, value: float, reward_range: tuple[float, float]) -> None:
        config = self._config
        gamma = max(config.discounts or [config.discount])
        # Some values hold entropy or a prior too, and a user's agent may mean anything by its own.
        holds_more = config.own.keys() & set(tagged("adds_to_values"))
        if gamma == 1 or config.time_unit or config.agent not in AGENTS or holds_more:
            return
        low, high = learned_reward(np.array(reward_range), config.reward_clip, 1.0) / (1 - gamma)
        value, slack = value / config.reward_scale, (high - low) / 2
        is_within = low - slack <= value <= high + slack
        self._rows_out_of_bounds = 0 if is_within else self._rows_out_of_bounds + 1
        if self._rows_out_of_bounds >= _ROWS_OUT_OF_BOUNDS:
            self._say(
                "values_out_of_bounds",
                f"Values average {shown(value)}, beyond the {shown(low)} to {shown(high)} that the "
                f"rewards so far allow. {self._steadier()}",
            )

    def _say_no_reward(self, totals: Row) -> None:
        self._say(
            "no_reward",
            f"No reward has been seen in {totals['env_steps']:,} steps. Check that step gives one. "
            f"If it is hard to find, try {_TO_EXPLORE}, or agent=dqfd with demonstrations.",
        )

    def _is_stuck(self, kept: Score, random: Score) -> bool:
        """Whether the policy goes in circles for nothing.

        Waiting out a time limit may be the best that can be done, if it beats random play.
        """
        if not kept.measure.stuck or random.measure.stuck:
            return False
        never_ends = kept.measure.name == "partial return" and not self._config.eval_max_steps
        return never_ends or not kept.is_surely_above(random)

    def _say_stuck(self, kept: Score) -> None:
        self._say(
            "stuck",
            f"The policy is stuck: in {kept.measure.stuck:,} of {kept.episodes:,} episodes it "
            "repeats moves that change nothing and earn nothing. Forbid such moves by an "
            "action_mask, make them cost something, or try more steps or eval_epsilon=0.01.",
        )

    def _say_no_better(self, kept: Score, random: Score) -> None:
        tune = spell_command("tune")
        remedy = f"Try more steps, memory=lru if an observation hides something, or `{tune}`."
        if (kept.mean, kept.margin) == (random.mean, random.margin):
            remedy = f"Every episode ends alike. If a goal is never found, try {_TO_EXPLORE}."
        elif kept.mean > random.mean:
            remedy = f"More eval_episodes than {kept.episodes:,} may show that it is. {remedy}"
        self._say(
            "no_better_than_random",
            f"The policy ({shown(kept.mean)}) is no better than random play "
            f"({shown(random.mean)}), as far as its episodes can tell. {remedy}",
        )

    def _steadier(self) -> str:
        config = self._config
        missing = {
            "normalize_observations=auto": not (config.normalize_observations or config.torso),
            "normalize_rewards": not (config.normalize_rewards or config.has_support),
            "layer_norm": not config.layer_norm,
            "learning_rate_schedule=linear": config.learning_rate_schedule == "constant",
        }
        remedies = [remedy for remedy, is_missing in missing.items() if is_missing]
        remedies.append(f"a learning_rate below {config.learning_rate:g}")
        return f"Try {', '.join(remedies)}, or a lower discount."

    def _say(self, finding: str, text: str) -> None:
        if finding not in self.findings:
            self.findings.append(finding)
            self.advice.append(text)
            notify(text)


def require_learning(summary: dict[str, Any]) -> None:
    """Fails a command whose run made no update, since a script may look only at its status."""
    if _NO_UPDATE in summary.get("diagnoses", ()):
        raise RunError("The run ended before its first update. It needs more steps.")


def require_limits(summary: dict[str, Any]) -> None:
    """Likewise fails a command whose policy does not keep its limits."""
    if _LIMIT_MISSED in summary.get("diagnoses", ()):
        raise RunError(
            "The run is complete and its policy is saved, but it does not keep its limits."
        )
