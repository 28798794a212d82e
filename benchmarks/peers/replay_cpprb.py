"""Times a round of cpprb's prioritised buffer."""

import cpprb
import numpy as np
import replay_common as common


def main() -> None:
    options = common.parser_for(__doc__).parse_args()
    random = np.random.default_rng(options.seed)
    observation = {"shape": common.OBSERVATION_SIZE}
    # `next_of` would hold each observation once, as qfleet does, but it is slower.
    columns = {"s_tm1": observation, "s_t": observation, "a_tm1": {"dtype": np.int32}}
    columns |= {"r_t": {}, "discount_t": {}}
    buffer = cpprb.PrioritizedReplayBuffer(options.items, columns, alpha=common.PRIORITY_EXPONENT)

    def items(count: int) -> dict[str, np.ndarray]:
        shown, numbers = common.observations(random, count), random.random(count, np.float32)
        fields = {"a_tm1": np.zeros(count, np.int32), "r_t": numbers, "discount_t": numbers}
        return {"s_tm1": shown, "s_t": shown, **fields}

    buffer.add(**items(options.items))
    new, priorities = items(common.ADDED), random.random(common.DRAWN, np.float32)

    def run_round() -> None:
        buffer.add(**new)
        drawn = buffer.sample(common.DRAWN, common.IMPORTANCE_EXPONENT)
        buffer.update_priorities(drawn["indexes"], priorities)

    common.time_and_report(run_round, ["cpprb"])


if __name__ == "__main__":
    main()
