"""Runs a plan on Ray or Launchpad."""

from qfleet.launch.hosting import run_hosted
from qfleet.launch.launchpad import engine as launchpad
from qfleet.launch.ray import engine as ray
from qfleet.messages import Listener
from qfleet.runs.plan import Plan


def run(plan: Plan, listener: Listener) -> None:
    run_hosted(ray.HOSTING if plan.config.launch == "ray" else launchpad.HOSTING, plan, listener)
