import pytest

from qfleet.errors import called_from_command


@pytest.fixture(autouse=True)
def _messages_name_flags():
    """Refusals are checked as the command words them."""
    with called_from_command():
        yield
