"""The process that holds a run's connection to Ray."""

from qfleet.launch.host import host
from qfleet.launch.mailbox import Mailbox
from qfleet.launch.ray.cluster import connected
from qfleet.launch.ray.job import RayJob
from qfleet.system.backends import cpu_only


def _run(job: RayJob, mailbox: Mailbox) -> None:
    with connected(job, mailbox.folder):
        from qfleet.launch.ray.driver import drive

        drive(job, mailbox)


if __name__ == "__main__":
    with cpu_only():  # Reading the job imports the user's modules.
        host(_run)
