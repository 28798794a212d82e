"""Offers a trainer's coordinator and evaluations over Courier."""

from collections.abc import Callable
from typing import Any

from qfleet.runs.trainer import Trainer
from qfleet.xla import on_host


def bind_trainer(server: Any, trainer: Trainer) -> None:
    coordinator, queue = trainer.coordinator, trainer.selection.queue
    for method in (
        *(coordinator.join, coordinator.request_permit, coordinator.report_block),
        *(coordinator.fetch, queue.take_job, queue.report_returns),
    ):
        server.Bind(method.__name__, _answering_from_host(method))


def _answering_from_host(method: Callable[..., Any]) -> Callable[..., Any]:
    """Parameters leave the device in Courier's thread, so the learner never waits for that."""
    return lambda *arguments: on_host(method(*arguments))
