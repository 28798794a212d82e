"""The process that holds a run's connection to Ray."""

import pickle

from qfleet.launch.host import host
from qfleet.launch.mailbox import Mailbox
from qfleet.launch.ray.cluster import connected


def _run(mailbox: Mailbox) -> None:
    order = pickle.loads(mailbox.plan.read_bytes())
    with connected(order, mailbox.folder):
        from qfleet.launch.ray.driver import drive

        drive(order, mailbox)


if __name__ == "__main__":
    host(_run)
