"""The check that must pass before Ray starts in a container."""

import pytest

from tests.docker.isolation import destinations_in, drops_all_that_leaves

DROP = "-A DOCKER-ISOLATION-STAGE-1 ! -d 172.18.0.0/16 -i br-1 -j DROP"
RULES = [
    "-A FORWARD -j DOCKER-USER",
    "-A FORWARD -j DOCKER-ISOLATION-STAGE-1",
    "-A FORWARD -i br-1 -o br-1 -j ACCEPT",
    DROP,
    "-A DOCKER-ISOLATION-STAGE-1 -j RETURN",
    "-A DOCKER-USER -j RETURN",
]


def test_a_default_route_is_seen():
    table = "Iface\neth0 00000000 010012AC 3 0 0 0 00000000\neth0 000012AC 0 1 0 0 0 0000FFFF"
    assert destinations_in(table) == {"0.0.0.0/0", "172.18.0.0/16"}


def test_the_engines_rules_close_only_the_bridge_that_they_name():
    assert drops_all_that_leaves(RULES, "br-1", "172.18.0.0/16")
    assert not drops_all_that_leaves(RULES, "br-2", "172.18.0.0/16")


@pytest.mark.parametrize("chain", ["FORWARD", "DOCKER-USER", "DOCKER-ISOLATION-STAGE-1"])
def test_a_rule_that_accepts_first_is_a_way_out(chain):
    assert not drops_all_that_leaves([f"-A {chain} -j ACCEPT", *RULES], "br-1", "172.18.0.0/16")
