"""An `on_metrics` callback that prints when the first update was logged, and ends the process."""

import os
import time


def report(row: dict[str, float]) -> None:
    if row["learner_steps"]:
        print(time.time(), flush=True)
        os._exit(0)
