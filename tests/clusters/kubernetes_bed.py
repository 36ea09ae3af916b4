"""A real Kubernetes of one node, in namespaces of its own that have no way out.

Its one image is busybox, and the container runtime lends each container this machine's Python and
Danaus. So the image stands for one that has them, and pods need no special volumes.
"""

import hashlib
import io
import json
import os
import platform
import secrets
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from beds import ROOT, TOOLS, need
from network import Unavailable
from scenes import Stage
from waiting import wait_until

IMAGE = "localhost/danaus:test"

_PROGRAMS = ROOT / "build/peers/kubernetes"
_PACKAGES = (
    *(f"kubernetes-{part}=1.34.3" for part in ("server", "client", "node")),
    "etcd=3.4.16",
)
# With no proxy for services, the API listens at its own service's address, which is the node's too.
_API = "10.78.0.1"
_CGROUPS = Path("/sys/fs/cgroup")
_CONTROLLERS = ("blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids")
# A kubelet would set these for the whole machine, so it is shown files that have them already.
_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25000000,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{0}"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
cni.conf_dir = "{1}/cni"
containerd.snapshotter = "native"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.base_runtime_spec = "{1}/container.json"
"""
_KINDS = "pods,statefulsets,services,secrets,controllerrevisions,endpointslices"


def _install():
    need(
        "containerd", "runc", "containernetworking-plugins", "busybox-static", "openssl", "iproute2"
    )
    if (_PROGRAMS / "installed").exists():
        return
    if not shutil.which("micromamba"):
        raise Unavailable("it needs micromamba, to install Kubernetes from conda-forge")
    command = ["micromamba", "create", "-qy", "-p", _PROGRAMS, "-c", "conda-forge", *_PACKAGES]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    (_PROGRAMS / "installed").touch()


def _own_cgroups():
    """This process's folder in each hierarchy."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controller: path for _, controller, path in lines}
    if not all(name in paths and os.access(_CGROUPS / name, os.W_OK) for name in _CONTROLLERS):
        raise Unavailable("it needs writable cgroups of version 1, one hierarchy a controller")
    return [_CGROUPS / name / paths[name].lstrip("/") for name in _CONTROLLERS]


def _remove_cgroup(folder):
    def is_removed():
        with suppress(OSError):  # Its last processes are still dying.
            for each, _, _ in os.walk(folder, topdown=False):
                os.rmdir(each)
        return not folder.exists()

    wait_until(is_removed, f"the removal of {folder}")


def _tar(files, links=()):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name, target in dict(links).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return archive.getvalue()


def _image():
    usr = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    layer = _tar({"busybox": Path("/bin/busybox").read_bytes(), "tmp/.keep": b""}, usr)
    configuration = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {
            "Env": [f"PATH={Path(sys.executable).parent}:/usr/bin", "OMP_NUM_THREADS=1"],
            # As a pod's first process, it reaps orphans.
            "Cmd": ["/busybox", "sh", "-c", "/busybox sleep 999999999 & wait"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "image.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"image.json": configuration, "manifest.json": manifest}
    return _tar({"layer.tar": layer} | {k: json.dumps(v).encode() for k, v in documents.items()})


def _lent_folders():
    wanted = {"/usr", str(ROOT), sys.prefix, sys.base_prefix}
    wanted |= {path for path in sys.path if path.endswith("site-packages") and os.path.isdir(path)}
    return [one for one in wanted if not any(one.startswith(f"{other}/") for other in wanted)]


class KubernetesBed(Stage):
    def __init__(self):
        _install()
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kube-")))
            self.kubeconfig = self._folder / "kubeconfig"
            cgroups = [self._cgroup(stack, own) for own in _own_cgroups()]
            self._cgroups = dict(zip(_CONTROLLERS, cgroups, strict=True))
            # Or the whole cluster would get as much of a busy machine as one process does.
            (self._cgroups["cpu"] / "cpu.shares").write_text("8192")
            self._open(stack, cgroups)
            try:
                self._start_control_plane()
                self._start_node()
                self._await("kubectl", "get", "serviceaccount", "default")
            except AssertionError as error:
                for log in self._folder.glob("*.log"):
                    error.add_note(f"{log.name}: {log.read_text(errors='replace')[-1500:]}")
                raise
            self._stack = stack.pop_all()

    def close(self):
        self._stack.close()

    def _cgroup(self, stack, parent):
        folder = parent / self._folder.name
        folder.mkdir()
        stack.callback(_remove_cgroup, folder)
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (parent / name).exists():
                (folder / name).write_text((parent / name).read_text())
        return folder

    def _open(self, stack, cgroups):
        """A shell is the first process of the bed, so all of it ends when that one's input does."""
        joining = "".join(f"echo $$ >{shlex.quote(str(each))}/cgroup.procs && " for each in cgroups)
        spaces = "--net --uts --mount --ipc --cgroup --pid --fork --kill-child --mount-proc"
        self._shell = stack.enter_context(
            subprocess.Popen(
                ["sh", "-c", f"{joining}exec unshare {spaces} bash -e"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                cwd=self._folder,
                env=self._settings(),
                start_new_session=True,
            )
        )
        try:
            self._tell(f"hostname node; ip link set lo up; ip address add {_API}/32 dev lo")
        except AssertionError as error:
            raise Unavailable(f"it needs namespaces: {error}") from None

    def _settings(self):
        return {
            "PATH": f"{TOOLS}:{_PROGRAMS}/bin",
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self._folder / "cache"),
            "NO_PROXY": "*",
            "no_proxy": "*",
        }

    def _tell(self, script):
        with suppress(BrokenPipeError):
            print(script, "echo done", sep="\n", file=self._shell.stdin, flush=True)
        said = ""
        while (line := self._shell.stdout.readline()) != "done\n":
            assert line, f"the bed's shell failed: {said}"
            said += line
        return said

    def _daemon(self, program, **flags):
        words = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
        self._tell(f"{shlex.join(words)} </dev/null >{program}.log 2>&1 &")

    def _await(self, *words):
        script = (
            f"if {shlex.join(words)} </dev/null &>>awaited.log; then echo yes; else sleep 0.2; fi"
        )
        wait_until(lambda: self._tell(script), shlex.join(words), 300)

    def _write(self, name, document):
        (self._folder / name).write_text(json.dumps(document))
        return self._folder / name

    def command(self, words):
        """On the node's network, but with this machine's files and process ids."""
        settings = [f"{name}={value}" for name, value in self._settings().items()]
        outside = "--unset=KUBERNETES_SERVICE_HOST"
        return [
            "env",
            outside,
            *settings,
            "nsenter",
            f"--target={self._shell.pid}",
            "--net",
            *words,
        ]

    def kubeconfig_for(self, token):
        cluster = {"server": f"https://{_API}", "certificate-authority": f"{self._folder}/api.crt"}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": "bed", "user": {"token": token}}],
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "bed"}}],
            "current-context": "bed",
        }

    def _start_control_plane(self):
        token = secrets.token_hex(16)
        self._write("kubeconfig", self.kubeconfig_for(token))
        (self._folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        self._tell(f"""
            mkdir etcd; mount -t tmpfs tmpfs etcd
            openssl req -x509 -newkey rsa:2048 -nodes -keyout api.key -out api.crt -days 7 \
                -subj /CN=api -addext subjectAltName=IP:{_API} 2>/dev/null""")
        self._daemon("etcd", data_dir="etcd/data")
        self._daemon(
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            advertise_address=_API,
            secure_port=443,
            service_cluster_ip_range="10.78.0.0/24",
            tls_cert_file="api.crt",
            tls_private_key_file="api.key",
            token_auth_file="tokens",
            authorization_mode="RBAC",
            service_account_issuer=f"https://{_API}",
            service_account_key_file="api.key",
            service_account_signing_key_file="api.key",
            kubelet_preferred_address_types="InternalIP",
        )
        self._await("kubectl", "get", "--raw", "/readyz")
        alone = {"kubeconfig": self.kubeconfig, "leader_elect": "false", "secure_port": 0}
        self._daemon("kube-scheduler", **alone)
        self._daemon(
            "kube-controller-manager",
            service_account_private_key_file="api.key",
            root_ca_file="api.crt",
            flex_volume_plugin_dir="plugins",
            node_monitor_grace_period="1h",
            **alone,
        )

    def _prepare_node(self):
        """What the node's programs write stays within the bed."""
        self._tell(f"""
            for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs $folder; done
            umount -R {_CGROUPS}; mount -t tmpfs tmpfs {_CGROUPS}
            for name in {" ".join(_CONTROLLERS)}; do
                mkdir {_CGROUPS}/$name; mount -t cgroup -o $name cgroup {_CGROUPS}/$name
            done
            mount --make-rshared /""")
        for index, (name, value) in enumerate(_SYSCTLS.items()):
            self._tell(f"echo {value} >/run/{index}; mount --bind /run/{index} /proc/sys/{name}")

    def _start_runtime(self):
        addresses = {
            "type": "host-local",
            "subnet": "10.78.1.0/24",
            "routes": [{"dst": f"{_API}/32"}],
        }
        bridge = {"type": "bridge", "isGateway": True, "ipam": addresses}
        (self._folder / "cni").mkdir()
        self._write("cni/bed.conflist", {"cniVersion": "1.0.0", "name": "bed", "plugins": [bridge]})
        (self._folder / "image.tar").write_bytes(_image())
        (self._folder / "containerd.toml").write_text(_CONTAINERD.format(IMAGE, self._folder))
        base = json.loads(self._tell("ctr oci spec"))
        base["process"].pop("rlimits", None)
        base["mounts"] += [
            {"type": "bind", "source": folder, "destination": folder, "options": ["rbind", "ro"]}
            for folder in _lent_folders()
        ]
        self._write("container.json", base)
        self._daemon("containerd", config="containerd.toml")
        self._await("ctr", "-n", "k8s.io", "images", "import", "--snapshotter=native", "image.tar")

    def _start_node(self):
        self._prepare_node()
        self._start_runtime()
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": _API,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "evictionHard": {"memory.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "failSwapOn": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "localStorageCapacityIsolation": False,
            "volumePluginDir": f"{self._folder}/plugins",
            "resolvConf": "",
            "clusterDNS": [_API],
        }
        configuration = self._write("kubelet.json", kubelet)
        self._daemon("kubelet", config=configuration, kubeconfig=self.kubeconfig, node_ip=_API)
        self._await("kubectl", "wait", "--for=condition=Ready", "node/node", "--timeout=5s")
        self._await("sh", "-c", "kubectl get node node -o jsonpath={.spec} | grep -qv taints")

    def favour_newcomers(self, cpu_seconds):
        """Containers that have used less get the cores first, as if they had a node of their own.

        Among dozens of busy pods on a few cores, a start would take minutes.
        """
        cpu, accounts = self._cgroups["cpu"], self._cgroups["cpuacct"]
        for container in cpu.glob("k8s.io/*/"):
            with suppress(OSError):  # It has just ended.
                used = int((accounts / container.relative_to(cpu) / "cpuacct.usage").read_text())
                (container / "cpu.shares").write_text("1024" if used < cpu_seconds * 1e9 else "2")

    def kubectl(self, *words, **options):
        return self.run("kubectl", *words, **options)

    def new_namespace(self):
        name = f"test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", name)
        return name

    def objects(self, namespace, kinds=_KINDS):
        return json.loads(self.kubectl("-n", namespace, "get", kinds, "-o", "json"))["items"]

    def kill_pod(self, namespace, name):
        """Kills its container with no notice, as the loss of a node would, and deletes it."""
        field = "jsonpath={.status.containerStatuses[0].containerID}"
        container = self.kubectl("-n", namespace, "get", "pod", name, "-o", field).split("//")[1]
        self._tell(f"ctr -n k8s.io tasks kill --signal SIGKILL {container}")
        self.kubectl("-n", namespace, "delete", "pod", name, "--force", "--ignore-not-found")
