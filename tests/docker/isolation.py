"""Shows that a Docker network has no way out, from routes and rules. Nothing is sent."""

import ipaddress
import json

from tests.docker.tools import output_of

_ISOLATION = "DOCKER-ISOLATION-STAGE-1"


def require_no_way_out(name, image):
    (network,) = json.loads(output_of("docker", "network", "inspect", name))
    assert network["Internal"]
    assert not network["EnableIPv6"]
    (subnet,) = (entry["Subnet"] for entry in network["IPAM"]["Config"])
    table = output_of("docker", "run", "--rm", f"--network={name}", image, "cat", "/proc/net/route")
    # Newer engines give such a network no gateway. Older ones drop what is sent through it.
    if destinations_in(table) != {subnet}:
        rules = output_of("iptables", "--list-rules").splitlines()
        assert drops_all_that_leaves(rules, f"br-{network['Id'][:12]}", subnet), rules


def destinations_in(route_table):
    def address(digits):
        return ipaddress.IPv4Address(bytes.fromhex(digits)[::-1])

    rows = [line.split() for line in route_table.splitlines()[1:]]
    return {str(ipaddress.IPv4Network(f"{address(row[1])}/{address(row[7])}")) for row in rows}


def drops_all_that_leaves(rules, bridge, subnet):
    """Whether a forwarded packet meets the bridge's DROP before any rule that could pass it."""

    def chain(name):
        return [rule.split(" ", 2)[2] for rule in rules if rule.startswith(f"-A {name} ")]

    drop = f"! -d {subnet} -i {bridge} -j DROP"
    if chain("FORWARD")[:2] != ["-j DOCKER-USER", f"-j {_ISOLATION}"]:
        return False
    if chain("DOCKER-USER") not in ([], ["-j RETURN"]) or drop not in chain(_ISOLATION):
        return False
    earlier = chain(_ISOLATION)[: chain(_ISOLATION).index(drop)]
    return all(rule.endswith(("-j DROP", "-j DOCKER-ISOLATION-STAGE-2")) for rule in earlier)
