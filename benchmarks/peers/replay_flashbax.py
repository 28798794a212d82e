"""Times a round of flashbax's prioritised buffer, on inputs already in place."""

from typing import Any

import numpy as np
import replay_common as common
import w1_common


def main() -> None:
    options = common.parser_for(__doc__).parse_args()
    w1_common.pin_to_cores(1)  # A second core brings nothing on work this small.

    import flashbax
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    random = np.random.default_rng(options.seed)
    buffer = flashbax.make_prioritised_trajectory_buffer(
        add_batch_size=common.ADDED,
        sample_batch_size=common.DRAWN,
        sample_sequence_length=2,
        period=1,
        min_length_time_axis=2,
        max_length_time_axis=options.items // common.ADDED,
        priority_exponent=common.PRIORITY_EXPONENT,
    )

    def steps(length: int) -> dict[str, jax.Array]:
        numbers = random.random((common.ADDED, length), np.float32)
        fields = {"a": numbers.astype(np.int32), "r": numbers, "discount": numbers}
        return jax.device_put({"s": common.observations(random, *numbers.shape), **fields})

    new, many = steps(1), steps(common.FILLED_AT_ONCE // common.ADDED)
    state = jax.jit(buffer.init)(jax.tree.map(lambda x: x[0, 0], new))
    add = jax.jit(buffer.add, donate_argnums=0)
    for _ in range(options.items // common.FILLED_AT_ONCE):
        state = add(state, many)

    # Three calls: within a single one, XLA copies the whole tree.
    @jax.jit
    def sample(state: Any) -> Any:
        drawn = buffer.sample(state, jax.random.key(state.running_index))
        return drawn, common.importance_weights(drawn.probabilities)

    set_priorities = jax.jit(buffer.set_priorities, donate_argnums=0)
    priorities = jax.device_put(random.random(common.DRAWN, np.float32))

    def run_round() -> None:
        nonlocal state
        state = add(state, new)
        state = set_priorities(state, sample(state)[0].indices, priorities)

    common.time_and_report(run_round, ["flashbax", "jax"])


if __name__ == "__main__":
    main()
