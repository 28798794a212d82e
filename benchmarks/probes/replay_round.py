"""Times a round of one of qfleet's tables."""

import contextlib

import numpy as np
from gymnasium import spaces

from benchmarks.peers import replay_common as common
from qfleet.agents.assemble import make_algorithm, make_layout
from qfleet.config.settings import Config, LearningSettings
from qfleet.envs.spaces import make_spec
from qfleet.launch.tables import open_table
from qfleet.replay.table import Block


def main() -> None:
    parser = common.parser_for(__doc__)
    parser.add_argument("replay", choices=("embedded", "reverb"))
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    spec = make_spec(spaces.Box(0, 1, (common.OBSERVATION_SIZE,)), spaces.Discrete(2), {})
    settings = LearningSettings(
        replay=options.replay,
        max_replay_size=options.items,
        priority_exponent=common.PRIORITY_EXPONENT,
    )
    shown = common.observations(random, common.FILLED_AT_ONCE)
    numbers = random.random(common.FILLED_AT_ONCE, "f4")
    columns = {"a_tm1": numbers.astype(np.int32), "r_t": numbers, "discount_t": numbers}
    priorities, start = random.random(common.DRAWN, np.float32), 0

    def block(count: int) -> Block:
        """Each item begins where the same environment stood a step before."""
        nonlocal start
        first, start = start, start + count
        s_t = np.arange(first, start)[:, None]
        pointers = {"s_tm1": s_t - common.ADDED if first else s_t, "s_t": s_t}
        fields = {name: column[:count] for name, column in columns.items()}
        observations = {"observation": shown[:count]}
        return Block(0, first, start - common.ADDED, observations, pointers, fields, None)

    def run_round() -> np.ndarray:
        table.insert(block(common.ADDED))
        drawn = table.sample(common.DRAWN)
        table.update_priorities(drawn.keys, priorities)
        return common.importance_weights(drawn.probabilities)

    layout = make_layout(make_algorithm(Config(env="unused"), spec))
    with contextlib.closing(open_table(settings, layout)) as table:
        while start < options.items:
            table.insert(block(common.FILLED_AT_ONCE))
        common.time_and_report(run_round, ["numba"])


if __name__ == "__main__":
    main()
