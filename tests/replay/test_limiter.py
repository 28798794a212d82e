from hypothesis import given
from hypothesis import strategies as st

from qfleet.config.settings import LearningSettings
from qfleet.learners.learner import make_limiter
from qfleet.replay.table import ItemKind, Layout

TRANSITIONS = Layout({}, {}, {})


@given(
    batch_size=st.sampled_from([1, 32, 256]),
    ratio=st.sampled_from([0.25, 1, 32]),
    min_size=st.sampled_from([1, 100]),
    block=st.sampled_from([1, 8, 64]),
    turns=st.lists(st.booleans(), min_size=200, max_size=400),
)
def test_someone_can_always_go_on_and_the_learner_is_never_ahead_or_far_behind(
    batch_size, ratio, min_size, block, turns
):
    settings = LearningSettings(
        batch_size=batch_size, samples_per_insert=ratio, min_replay_size=min_size, block_steps=1
    )
    limiter, inserts, samples = make_limiter(settings, TRANSITIONS, block), 0, 0
    for is_actors_turn in turns:
        assert limiter.can_insert() or limiter.can_sample()
        if is_actors_turn and limiter.can_insert():
            limiter.record_inserts(block)
            inserts += block
        elif limiter.can_sample():
            limiter.record_call()
            samples += limiter.samples_per_call
        earned = ratio * max(0, inserts - min_size)
        assert 0 <= earned - samples <= 2 * (limiter.samples_per_call + ratio * block)


def test_actors_that_deliver_together_need_not_wait_but_a_second_round_must():
    settings = LearningSettings(
        batch_size=128, samples_per_insert=1, min_replay_size=1, block_steps=1
    )
    limiter = make_limiter(settings, TRANSITIONS, envs=100, blocks_at_once=32)
    limiter.record_inserts(32 * 100)
    assert limiter.can_insert()
    limiter.record_inserts(2 * 100)
    assert not limiter.can_insert()


def test_a_rollout_that_was_lost_in_a_restart_is_not_waited_for():
    limiter = make_limiter(LearningSettings(), Layout({}, {}, {}, kind=ItemKind.ROLLOUT), envs=4)
    limiter.record_inserts(3)
    assert (limiter.can_insert(), limiter.can_sample()) == (False, True)
    limiter.restore(limiter.save(), size=0)
    assert (limiter.can_insert(), limiter.can_sample()) == (True, False)
