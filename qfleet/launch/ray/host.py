"""The process that holds a run's connection to Ray."""

from qfleet.launch.host import host
from qfleet.launch.mailbox import Mailbox
from qfleet.launch.ray.cluster import connected
from qfleet.launch.ray.order import Order


def _run(order: Order, mailbox: Mailbox) -> None:
    with connected(order, mailbox.folder):
        from qfleet.launch.ray.driver import drive

        drive(order, mailbox)


if __name__ == "__main__":
    host(_run)
