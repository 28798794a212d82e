"""What the compose files promise, as `docker compose config` reads them."""

import functools
import re
from pathlib import Path

import pytest

from qfleet.cli.parser import parse
from tests.docker.tools import compose_config
from tests.support import ROOT

NODES, RAY = ("compose.yaml",), ("compose.ray.yaml",)
NODES_GPU, RAY_GPU = (*NODES, "compose.gpu.yaml"), (*RAY, "compose.ray.gpu.yaml")
LEARNERS = {NODES: "learner", NODES_GPU: "learner", RAY: "job", RAY_GPU: "job"}

config_of = functools.cache(compose_config)
every_combination = pytest.mark.parametrize("files", LEARNERS, ids=lambda files: files[-1])


def mounts_of(service):
    return {volume["target"]: volume for volume in service["volumes"]}


def build_of(service, services):
    """Services that share an image leave it to one of them to build."""
    (build,) = (
        x["build"] for x in services.values() if "build" in x and x["image"] == service["image"]
    )
    return build


def test_no_file_is_left_out():
    assert {path.name for path in ROOT.glob("docker/*.yaml")} == {files[-1] for files in LEARNERS}


@every_combination
def test_nothing_can_be_reached_from_outside(files):
    config = config_of(*files)
    for service in config["services"].values():
        assert not service.keys() & {"ports", "network_mode", "privileged", "user"}
        assert all(config["networks"][name].get("internal") for name in service["networks"])


@every_combination
def test_launchpad_is_built_for_the_one_platform_of_its_wheels_and_ray_for_the_hosts(files):
    platforms = {service.get("platform") for service in config_of(*files)["services"].values()}
    assert platforms == {"linux/amd64" if files in (NODES, NODES_GPU) else None}


@every_combination
def test_services_are_watched_and_restart_a_bounded_number_of_times_on_failure_only(files):
    for service in config_of(*files)["services"].values():
        assert re.fullmatch(r"on-failure:\d+", service["restart"])
        assert service["healthcheck"]["test"][0] == "CMD-SHELL"
        assert service["init"]


@every_combination
def test_checkpoints_have_a_volume_and_minutes_to_be_written(files):
    services = config_of(*files)["services"]
    writers = {name for name in services if "/runs/default" in services[name]["command"]}
    assert writers == {LEARNERS[files], "replay"} & services.keys()
    for name in writers:
        runs = mounts_of(services[name])["/runs"]
        assert (runs["type"], runs["source"]) == ("volume", "runs")
        assert re.fullmatch(r"\d+m\d+s", services[name]["stop_grace_period"])
    # `down` stops a service before those that it depends on.
    needed = {"replay", "head", "worker"} & services.keys()
    assert services[LEARNERS[files]]["depends_on"].keys() == needed


@every_combination
def test_only_the_learner_gets_a_gpu_and_the_image_for_it(files):
    services = config_of(*files)["services"]
    for name, service in services.items():
        has_gpu = len(files) == 2 and name == LEARNERS[files]
        reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {})
        assert [x["capabilities"] for x in reserved.get("devices", [])] == [["gpu"]] * has_gpu
        build = build_of(service, services)
        assert build["target"] == ("ray" if "ray" in files[0] else "launchpad") + "-cuda" * has_gpu
        assert f" AS {build['target']}\n" in Path(build["context"], build["dockerfile"]).read_text()


@every_combination
def test_variables_choose_the_run_and_bring_the_users_code(files, tmp_path):
    services = compose_config(
        *files,
        QFLEET_ARGS="--env mine:make --hidden-sizes 8 8",
        QFLEET_ACTORS="7",
        QFLEET_RUN="second",
        QFLEET_CODE=str(tmp_path),
        QFLEET_PACKAGES="pygame-ce",
        LAUNCHPAD_BASE="mine:3.10",
        RAY_BASE="mine:3.12",
    )["services"]
    command = " ".join(services[LEARNERS[files]]["command"])
    for words in ["--env mine:make --hidden-sizes 8 8", "--actors 7", "/runs/second"]:
        assert words in command
    for service in services.values():
        assert "/runs/default" not in service["command"]
        assert mounts_of(service)["/code"]["source"] == str(tmp_path)
        arguments = {"PACKAGES": "pygame-ce", "LAUNCHPAD_BASE": "mine:3.10"}
        arguments |= {"RAY_BASE": "mine:3.12"} if "ray" in files[0] else {}
        assert build_of(service, services)["args"] == arguments


def test_actors_can_be_scaled():
    actor = compose_config(*NODES, QFLEET_ACTORS="7")["services"]["actor"]
    assert actor["deploy"]["replicas"] == 7
    assert not actor.keys() & {"container_name", "hostname"}


def test_ray_needs_a_token_and_sends_no_usage_statistics():
    for service in config_of(*RAY)["services"].values():
        environment = service["environment"]
        assert environment["RAY_AUTH_MODE"] == "token"
        assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
        token_folder = str(Path(environment["RAY_AUTH_TOKEN_PATH"]).parent)
        assert mounts_of(service)[token_folder]["source"] == "cluster"


def test_the_node_commands_parse_share_a_secret_and_write_the_file_that_is_checked():
    for name, service in config_of(*NODES)["services"].items():
        words = service["command"][service["command"].index("node") :]
        assert words[1] == name
        _, arguments = parse(words)
        assert f" {arguments['health_file']} " in service["healthcheck"]["test"][1]
        assert mounts_of(service)[str(Path(arguments["secret_file"]).parent)]["source"] == "cluster"


def test_the_ray_job_parses():
    command = config_of(*RAY)["services"]["job"]["command"]
    _, arguments = parse(command[command.index("train") :])
    assert (arguments["launch"], arguments["resume"]) == ("ray", True)
