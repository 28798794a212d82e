"""Says what a score is, where it is not the mean return of whole, different episodes."""

from collections.abc import Sequence

from qfleet.actors.horizon import warm_up_steps
from qfleet.actors.scores import Score, shown
from qfleet.messages import Measure

NO_END = (
    "No episode has ended, so the task is taken to have no end. If its episodes are only very "
    "long, set eval_max_steps above their length."
)


def scored(score: str, episodes: int, measure: Measure) -> str:
    """The rest of a sentence that begins with who played."""
    if measure.is_per_step:
        text = f"earns a reward per step of {score}, over {window_of(measure)}"
    elif measure.cut:
        text = f"has a partial return of {score}"
    else:
        text = f"scores {score}"
    if measure.are_identical:
        text += ", and every episode played was the same"
    elif measure.are_repeats:
        text += f" over the {episodes:,} episodes that the copies repeat"
    elif measure.is_per_step:
        text += f" from {episodes:,} {'start' if episodes == 1 else 'starts'}"
    else:
        text += f" over {episodes:,} fresh {'episode' if episodes == 1 else 'episodes'}"
    if measure.cut and not measure.is_per_step:
        text += f": {cut_of(episodes, measure)}"
    return f"{text}."


def evaluation_lines(score: Score, returns: Sequence[float]) -> str:
    """What `qfleet eval` prints."""
    measure, mean = score.measure, f"Mean {score.measure.name} {score.mean:.4g}"
    if measure.are_identical:
        lines = [f"{mean}: all {len(returns)} episodes were the same"]
    else:
        extremes = f"lowest {min(returns):.4g}, highest {max(returns):.4g}"
        lines = [f"{mean} over {score.episodes} episodes ({extremes})"]
    if score.interval:
        lines.append(f"95% interval of the mean: {' to '.join(map(shown, score.interval))}")
    if measure.are_repeats:
        lines.append("Each copy repeats an episode of its own, so there are no others.")
    if measure.is_per_step:
        lines += [f"Each was scored over {window_of(measure)}.", NO_END]
    elif measure.cut:
        lines.append(f"{cut_of(score.episodes, measure).capitalize()}.")
    return "\n".join(lines)


def window_of(measure: Measure) -> str:
    assert measure.cut_at
    return f"steps {warm_up_steps(measure.cut_at) + 1:,} to {measure.cut_at:,}"


def cut_of(episodes: int, measure: Measure) -> str:
    which = "each episode" if measure.are_identical else f"{measure.cut:,} of {episodes:,} episodes"
    return f"{which} had not ended when cut off at {measure.cut_at:,} steps"
