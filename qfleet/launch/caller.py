"""Runs a plan on Ray or Launchpad, until training.py calls the engines itself."""

from qfleet.launch.engine import engine_for
from qfleet.messages import Listener
from qfleet.runs.plans import EnvPlan


def run(plan: EnvPlan, listener: Listener) -> None:
    engine_for(plan.config).run([plan], [listener])
