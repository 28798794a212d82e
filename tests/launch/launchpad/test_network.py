"""Who can reach a real Courier server. Every connection here is to the loopback."""

import contextlib
import os
import socket
import ssl
import threading

import psutil
import pytest

from qfleet.errors import InputError
from qfleet.launch.isolation import private_folder
from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.reverb.server import ReverbTable
from qfleet.launch.launchpad.secret import tls_for
from qfleet.launch.launchpad.transport import ManyHosts, OneHost, serve_privately
from tests.replay.test_tables import LAYOUT
from tests.support import wait_for

pytestmark = pytest.mark.launchpad

SECRET = b"correct horse battery staple"


class MakesFolder:
    """Leaves a trace where it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def courier():
    return import_launchpad_module("courier")


@pytest.fixture
def folder():
    with private_folder() as folder:
        yield folder


@pytest.fixture
def start(courier):
    with contextlib.ExitStack() as stack:

        def start(port):
            server = courier.Server(port=port)
            server.Start()
            stack.callback(server.Stop)
            return server

        yield start


def serve_echo(network, start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    network.serve(start, address)[0].Bind("echo", lambda value: value)
    return address


def test_a_private_server_has_no_port_and_drops_whoever_came_early(courier, folder, start):
    early = socket.socket()

    def start_and_be_reached(port):
        server = start(port)
        early.connect(("127.0.0.1", port))
        assert early.recv(1)  # It has been accepted.
        return server

    with early:
        server = serve_privately(start_and_be_reached, f"unix:{folder}/server")
        server.Bind("echo", lambda value: value)
        early.settimeout(60)
        while early.recv(1000):
            pass
    assert courier.Client(f"unix:{folder}/server", call_timeout=60).echo("hello") == "hello"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.port))


def test_reverb_answers_nobody_on_the_port_that_it_starts_on(folder):
    """A gRPC server speaks first, so silence shows that it never had the connection."""
    address, early = f"unix:{folder}/server", []

    def serve(start):
        def start_and_be_reached(port):
            server = start(port)
            early.extend(socket.create_connection(("127.0.0.1", port), 60) for _ in range(20))
            return server

        return OneHost(folder).serve(start_and_be_reached, address, shares_port=True)

    with contextlib.closing(ReverbTable(LAYOUT, 10, 0, serve=serve)) as table:
        assert len(table) == 0
        for client in early:
            with client, pytest.raises(ConnectionResetError):
                client.recv(1)


def test_only_a_peer_with_the_secret_has_anything_unpickled(tmp_path, courier, folder, start):
    network = ManyHosts(folder, SECRET)
    address = serve_echo(network, start)
    for way_in in (address, ManyHosts(folder, SECRET.upper()).reach(address)):
        with pytest.raises(Exception, match=r"(?i)deadline"):
            courier.Client(way_in, call_timeout=1).echo(MakesFolder(tmp_path / "stranger"))
    member = courier.Client(network.reach(address), call_timeout=60)
    with contextlib.suppress(Exception):  # What `mkdir` returns is no object to rebuild.
        member.echo(MakesFolder(tmp_path / "member"))
    assert [path.name for path in tmp_path.iterdir()] == ["member"]
    large = os.urandom(2**22)
    assert member.echo(large) == large


def test_a_silent_client_holds_nobody_up_and_a_closed_one_leaves_nothing(courier, folder, start):
    network = ManyHosts(folder, SECRET)
    address = serve_echo(network, start)
    port = int(address.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port)):
        for _ in range(20):
            network.connect(address).close()
        assert courier.Client(network.reach(address), call_timeout=60).echo(1) == 1
    wait_for(lambda: sum(c.laddr.port == port for c in psutil.Process().net_connections()) <= 2)


def test_secrets_that_do_not_agree_are_named(folder, start):
    address = serve_echo(ManyHosts(folder, SECRET), start)
    with pytest.raises(InputError, match="has another secret"):
        ManyHosts(folder, SECRET.upper()).connect(address)
    ManyHosts(folder, SECRET).connect(address).close()


def test_whoever_is_on_the_way_can_neither_read_nor_alter_a_call(courier, folder, start):
    network, heard, alters = ManyHosts(folder, SECRET), bytearray(), threading.Event()
    port = int(serve_echo(network, start).rpartition(":")[2])

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(2**16)):
                heard.extend(data)
                if alters.is_set() and len(data) > 2000:
                    data[-1000] ^= 1
                target.sendall(data)

    def stand_between(listener):
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for ends in ((client, server), (server, client)):
            threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=stand_between, args=[listener], daemon=True).start()
        way_in = network.reach(f"127.0.0.1:{listener.getsockname()[1]}")
        message = b"confidential" * 1000
        client = courier.Client(way_in, call_timeout=5)
        assert client.echo(message) == message
        assert len(heard) > 2 * len(message)
        assert b"confidential" not in heard
        alters.set()
        with pytest.raises(Exception, match=r"(?i)deadline|unavailable|closed"):
            client.echo(message)


def test_a_stranger_gets_no_certificate_and_an_overheard_name_lets_nobody_in(folder, start):
    host, port = serve_echo(ManyHosts(folder, SECRET), start).split(":")
    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE

    def greeting(name):
        with stranger.wrap_socket(
            socket.create_connection((host, port)), server_hostname=name
        ) as x:
            return x.recv(1)  # A gRPC server speaks first.

    for name in (None, "run"):
        with pytest.raises(ssl.SSLError, match="UNRECOGNIZED_NAME"):
            greeting(name)
    with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        greeting(tls_for(SECRET).server_name)
