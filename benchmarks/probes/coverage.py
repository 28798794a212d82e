"""Short runs on simulators in which any policy's worth is known exactly, and what each reports."""

import json
import sys
import tempfile
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import qfleet

RUNS = 8
CUES, LENGTH = 4, 5
# Too little to learn every cue each time, so the truth varies. Evaluation keeps its defaults.
TRAINING = {"steps": 2000, "hidden_sizes": (16,), "samples_per_insert": 2, "progress": False}


class Noisy(gymnasium.Env):
    """Each of five steps shows a cue. Naming it pays 1, beside normal noise of deviation 2."""

    observation_space = spaces.Discrete(CUES)
    action_space = spaces.Discrete(CUES)
    pay, length = 1.0, LENGTH

    def __init__(self, constant: int) -> None:
        self.constant = constant  # It differs between runs, and not between a run's copies.

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = 0
        self.cue = self.draw()
        return self.cue, {}

    def step(self, action: int) -> Any:
        reward = self.pay * (action == self.cue) + self.noise()
        self.time += 1
        self.cue = self.draw()
        return self.cue, reward, self.time == self.length, False, {}

    def draw(self) -> int:
        return int(self.np_random.integers(CUES))

    def noise(self) -> float:
        return self.np_random.normal(0, 2)

    def worth(self, is_right: np.ndarray) -> float:
        """Of a policy that names these cues."""
        return self.pay * is_right.mean() * (self.length or 1)


class SelfSeeding(Noisy):
    """Its constructor seeds the generator, and `reset` ignores its seed."""

    def __init__(self, constant: int) -> None:
        self.np_random = np.random.default_rng(constant)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return super().reset()


class Counted(Noisy):
    """Each episode is seeded by its number, so all copies play the same ones."""

    episodes = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.episodes += 1
        return super().reset(seed=self.constant * 10**6 + self.episodes)


class Deterministic(Noisy):
    def draw(self) -> int:
        return self.time % CUES

    def noise(self) -> float:
        return 0.0

    def worth(self, is_right: np.ndarray) -> float:
        return is_right[np.arange(LENGTH) % CUES].sum()


class Worthless(Noisy):
    pay = 0.0


class Endless(Noisy):
    length = 0


KINDS: dict[str, tuple[type[Noisy], dict[str, Any]]] = {
    "noisy": (Noisy, {}),
    "self-seeding": (SelfSeeding, {}),
    "counted": (Counted, {}),
    "deterministic": (Deterministic, {}),
    "stopping": (Worthless, {"stop_at_return": 0.1, "eval_every": 100}),
    "endless": (Endless, {}),
}


def run(kind: str, seed: int) -> dict[str, Any]:
    env, settings = KINDS[kind]
    with tempfile.TemporaryDirectory() as folder:
        given = TRAINING | settings | {"env_kwargs": {"constant": seed}}
        summary = qfleet.train(env=env, seed=seed, run_dir=folder, **given).summary
        is_right = qfleet.load(folder)(np.arange(CUES)) == np.arange(CUES)
    reported = {name: summary[name] for name in ("eval_return", "eval_interval", "stopped_by")}
    return reported | {"true": float(env(seed).worth(is_right))}


def main() -> None:
    kind, first = sys.argv[1], RUNS * int(sys.argv[-1])
    runs = [run(kind, seed) for seed in range(first, first + RUNS)]
    print(json.dumps({name: [each[name] for each in runs] for name in runs[0]}))


if __name__ == "__main__":
    main()
