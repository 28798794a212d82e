"""The test network itself: fault tests prove nothing if a cut cuts nothing."""

import subprocess
import sys

import pytest

from tests.network import Network

SERVER = """
import os, socket, sys
with socket.create_server(("", 7000)):
    print(os.getpid(), os.getcwd(), socket.gethostbyname(socket.gethostname()), flush=True)
    sys.stdin.read()
"""
CLIENT = """
import socket, sys
try:
    print(socket.create_connection(("server", 7000), float(sys.argv[1])).getsockname()[0])
except OSError as error:
    print(type(error).__name__)
"""


@pytest.fixture
def network():
    with Network(["server", "client", "other"]) as network:
        yield network


def output_of(network, host, *command):
    return subprocess.check_output([*network.prefix(host), *command], text=True).strip()


def test_hosts_reach_each_other_by_name_unless_cut(network, tmp_path):
    def call_from(host, patience=60):
        return output_of(network, host, sys.executable, "-c", CLIENT, str(patience))

    command = [*network.prefix("server"), sys.executable, "-c", SERVER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as server:
        said = server.stdout.readline().strip()
        assert said == f"{server.pid} {tmp_path} {network.address('server')}"
        assert call_from("client") == network.address("client")
        network.cut("client")
        assert call_from("client", patience=0.5) == "TimeoutError"
        assert call_from("other") == network.address("other")
        network.heal("client")
        assert call_from("client") == network.address("client")


def test_a_host_has_no_route_out(network):
    _, *routes = output_of(network, "client", "cat", "/proc/net/route").splitlines()
    assert [route.split()[1] for route in routes] == ["00004D0A"]  # 10.77.0.0, backwards.
