"""A real Kubernetes of one node, from its makers' programs, on a host that has no route out."""

import contextlib
import functools
import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.docker.tools import DOCKER, output_of
from tests.network import Network
from tests.support import ROOT, wait_for

IMAGE = "localhost/qfleet:test"
_PAUSE = "localhost/pause:test"
# The kubelet would change these folders and kernel settings of the machine, so it gets its own.
_KEEP_TO_ITSELF = """
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done
for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic{,_on_oops},keys/root_max{keys,bytes}}
do
  copy=$(mktemp -p /run) && cat /proc/sys/$name >$copy && mount --bind $copy /proc/sys/$name
done
mount --make-rshared /
echo ready
sleep infinity & wait
"""
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{programs}/../lib/cni", conf_dir = "{folder}/cni" }}
"""
_BRIDGE = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True}
_BRIDGE["ipam"] = {"type": "host-local", "subnet": "10.88.0.0/24"}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
    "failSwapOn": False,
    "clusterDomain": "cluster.local",
    "resolvConf": "",
}


class Kubernetes:
    """It has the `launchpad` image. Its daemons' logs are in `folder`."""

    def __init__(self, folder):
        self.folder, self._network = folder, Network(["node"], as_root=True)
        self._address = self._network.address("node")

    def __enter__(self):
        if os.geteuid() or not all(map(shutil.which, ("containerd", "runc", "iptables", "docker"))):
            pytest.fail("Kubernetes needs root, containerd, runc, iptables and a Docker engine.")
        self._programs = Path(output_of(ROOT / "scripts/find-tool", "kubelet").strip()).parent
        _build_images()
        with contextlib.ExitStack() as self._stack:
            self._stack.enter_context(self._network)
            self._stack.callback(shutil.rmtree, self.folder / "containerd", ignore_errors=True)
            self._stack.callback(wait_for, functools.partial(_has_removed_cgroups, _cgroups()))
            self._enter_host()
            [route] = self._run("ip", "route").splitlines()
            assert route.startswith("10.77.0.0/24 dev eth0")
            assert "via" not in self._run("ip", "-6", "route")
            self._start_control_plane()
            self._start_node()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)

    def kubectl(self, *arguments):
        return self._run("kubectl", f"--kubeconfig={self.folder}/kubeconfig", *arguments)

    def get(self, kind, *options):
        return json.loads(self.kubectl("get", kind, "--output=json", *options))["items"]

    def _enter_host(self):
        """Its first process reaps all others, and they end with it."""
        own = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*self._network.prefix("node"), *own, "bash", "-ec", _KEEP_TO_ITSELF]
        holder = self._stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self._stack.callback(holder.kill)
        assert holder.stdout.readline() == b"ready\n"
        [first] = Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().split()
        self._prefix = ["nsenter", f"--target={first}", "--net", "--uts", "--mount", "--pid"]
        self._prefix += ["env", f"PATH={self._programs}:/usr/sbin:/usr/bin:/sbin:/bin"]

    def _start_control_plane(self):
        folder, token = self.folder, secrets.token_hex()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        output_of("openssl", "genrsa", "-out", key := folder / "accounts.key")
        server = [f"--server=https://{self._address}:6443", "--insecure-skip-tls-verify"]
        self.kubectl("config", "set-cluster", "test", *server)
        self.kubectl("config", "set-credentials", "admin", f"--token={token}")
        self.kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
        self.kubectl("config", "use-context", "test")
        self._start("etcd", "--data-dir=/var/lib/etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--feature-gates=SizeBasedListCostEstimate=false",  # It needs a newer etcd.
            f"--advertise-address={self._address}",
            f"--token-auth-file={folder}/tokens",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        self._wait_for("get", "namespace", "default")
        for program in ("kube-controller-manager", "kube-scheduler"):
            self._start(program, f"--kubeconfig={folder}/kubeconfig", "--leader-elect=false")

    def _start_node(self):
        folder, access = self.folder, f"--kubeconfig={self.folder}/kubeconfig"
        (folder / "cni").mkdir()
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [_BRIDGE]}
        (folder / "cni/pods.conflist").write_text(json.dumps(network))
        config = _CONTAINERD.format(folder=folder, pause=_PAUSE, programs=self._programs)
        (folder / "containerd.toml").write_text(config)
        (folder / "kubelet.json").write_text(json.dumps(_KUBELET | {"clusterDNS": [self._address]}))
        zone = f"kubernetes cluster.local {{\nkubeconfig {folder}/kubeconfig test\n}}"
        (folder / "Corefile").write_text(f".:53 {{\n{zone}\n}}\n")
        self._start("containerd", f"--config={folder}/containerd.toml")
        output_of("docker", "save", f"--output={folder}/images.tar", IMAGE, _PAUSE)
        self._run("ctr", "--namespace=k8s.io", "images", "import", folder / "images.tar")
        (folder / "images.tar").unlink()
        self._start("kubelet", access, f"--config={folder}/kubelet.json")
        self._wait_for("wait", "node/node", "--for=condition=Ready")
        self._start(
            "kube-proxy",
            access,
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
        )
        self._start("coredns", "-conf", folder / "Corefile")
        self._wait_for("get", "serviceaccount", "default")

    def _run(self, *command):
        return output_of(*self._prefix, *command)

    def _start(self, program, *arguments):
        with (self.folder / f"{program}.log").open("w") as log:
            subprocess.Popen([*self._prefix, program, *map(str, arguments)], stdout=log, stderr=log)

    def _wait_for(self, *arguments):
        command = [*self._prefix, "kubectl", f"--kubeconfig={self.folder}/kubeconfig", *arguments]
        wait_for(lambda: not subprocess.run(command, capture_output=True).returncode, pause=1)


def _build_images():
    """No registry is asked, so even the container that holds a pod's namespaces is our own."""
    base = output_of(DOCKER / "make-base", "3.10").strip()
    options = [f"--file={DOCKER}/Dockerfile", f"--build-arg=LAUNCHPAD_BASE={base}"]
    output_of("docker", "build", *options, "--target=launchpad", f"--tag={IMAGE}", ROOT)
    pause = f'FROM {base}\nUSER 65535\nENTRYPOINT ["sleep", "infinity"]\n'
    command = ["docker", "build", "--quiet", f"--tag={_PAUSE}", "-"]
    subprocess.run(command, input=pause, text=True, check=True, capture_output=True)


def _cgroups():
    """Those of containerd's pods."""
    return {x for root in Path("/sys/fs/cgroup").glob("**/k8s.io") for x in root.glob("**/")}


def _has_removed_cgroups(earlier):
    """It cannot until their processes have gone."""
    folders = _cgroups() - earlier
    with contextlib.suppress(OSError):
        for folder in sorted(folders, reverse=True):
            folder.rmdir()
    return not any(folder.exists() for folder in folders)
