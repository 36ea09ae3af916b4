"""Jobs, allocations and training on a real Kubernetes, with only the rights that deploy/ grants."""

import base64
import json
import os
import signal
from pathlib import Path

import pytest
import yaml

from beds import ROOT
from danaus.job import JobError, exec_command
from kubernetes_bed import IMAGE
from running import ENDLESS, QUICK, Run
from scenes import HOSTILE, Witness, on_each, scene_command
from waiting import wait_until

POD = "os.uname().nodename"
FLAGS = ("--host-timeout", "10m", *QUICK, *ENDLESS)


class Team:
    """A namespace, and its service account `danaus`."""

    def __init__(self, bed):
        self.bed, self.name = bed, bed.new_namespace()
        self.kubectl("apply", "-f", ROOT / "deploy/rbac.yaml")
        token = self.kubectl("create", "token", "danaus", "--duration=24h").strip()
        self.kubeconfig = Path("kubeconfig").absolute()
        self.kubeconfig.write_text(json.dumps(bed.kubeconfig_for(token)))
        wait_until(
            lambda: (
                bed.attempt(*self.limited(["kubectl", "get", "pods", "-n", self.name])).returncode
                == 0
            )
        )

    def kubectl(self, *words, **options):
        return self.bed.kubectl("-n", self.name, *words, **options)

    def limited(self, words):
        return ["env", f"KUBECONFIG={self.kubeconfig}", *words]

    def command(self, words):
        return self.bed.command(self.limited(words))

    def play(self, scene, *arguments):
        return self.bed.run(*self.limited(scene_command(scene, self.name, *arguments)))

    def names(self, kinds):
        return [each["metadata"]["name"] for each in self.bed.objects(self.name, kinds)]

    def check_nothing_is_left(self):
        assert not self.names("statefulsets,services,secrets")
        wait_until(lambda: not self.bed.objects(self.name), "Kubernetes to collect the rest")


@pytest.fixture
def team(kubernetes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Team(kubernetes)
    yield made
    kubernetes.kubectl("delete", "namespace", made.name, "--wait=false")


def two_meshes(namespace, **options):
    from kubernetes import client

    from danaus.job.kubernetes import _WORKER_BOOTSTRAP_SCRIPT, ImageSpec, KubernetesJob

    job = KubernetesJob(namespace, **options)
    notes = {"labels": {"team": "x"}, "annotations": {"note": f"{HOSTILE}\n"}}
    job.add_mesh("a" * 63, 1, image_spec=ImageSpec(IMAGE, {"cpu": "10m"}), **notes)
    command = ["python", "-u", "-c", _WORKER_BOOTSTRAP_SCRIPT]
    container = client.V1Container(name="mine", image=IMAGE, command=command)
    template = client.V1PodTemplateSpec(spec=client.V1PodSpec(containers=[container]))
    job.add_mesh("b", 2, pod_template=template, port=7000)
    return job


def start_job(namespace):
    print(*on_each(two_meshes(namespace).state().b, POD))


def find_pods(namespace, instance):
    from danaus.job.kubernetes import KubernetesJob

    job = KubernetesJob(namespace)
    job.add_mesh("found", 2, label_selector=f"app.kubernetes.io/instance={instance}", port=7000)
    print(*on_each(job.state(None).found, POD))
    with pytest.raises(NotImplementedError, match="found its pods"):
        job.kill()


def reuse_job(namespace):
    job = two_meshes(namespace)
    state = job.state()
    witness = state.b.slice(hosts=0).spawn_procs().spawn("witness", Witness)
    assert witness.evaluate.call_one("os.getppid() > 1").get()
    assert exec_command(state.b, ["uname", "-n"], output_dir="names").get() == 0
    job.kill()


def test_a_job_lasts_until_it_is_killed_and_then_leaves_no_object(team):
    pods = team.play(start_job).split()
    instance = pods[0].removesuffix("-0")
    assert pods == [f"{instance}-0", f"{instance}-1"]
    labelled = json.loads(team.kubectl("get", "pods", "-l", "team=x", "-o", "json"))["items"]
    assert [pod["metadata"]["annotations"]["note"] for pod in labelled] == [f"{HOSTILE}\n"]
    assert team.kubectl("get", "service", instance, "-o", "jsonpath={.spec.clusterIP}") == "None"

    key = base64.b64decode(team.kubectl("get", "secret", instance, "-o", "jsonpath={.data.key}"))
    public = team.kubectl("get", "pods,statefulsets", "-o", "json") + team.kubectl("logs", pods[0])
    assert key.decode() not in public
    Path("key").write_bytes(key)
    Path("key").chmod(0o600)
    finder = ["DANAUS_KEY_FILE=key", *scene_command(find_pods, team.name, instance)]
    assert team.bed.run(*team.limited(finder)).split() == pods

    team.play(reuse_job)
    assert sorted(Path("names/stdout.txt").read_text().split()) == pods
    assert not team.names("pods")
    team.check_nothing_is_left()


def come_from_outside(namespace):
    import psutil
    from kubernetes import client, config

    from danaus.job.kubernetes import KubeConfig

    config.load_kube_config(client_configuration=(settings := client.Configuration()))
    job = two_meshes(namespace, kubeconfig=KubeConfig.from_config(settings))
    assert len(set(on_each(job.state().b, POD))) == 2
    peers = {each.raddr.ip for each in psutil.Process().net_connections() if each.raddr}
    assert not any(peer.startswith("10.78.1.") for peer in peers), peers
    job.kill()


def test_a_client_outside_goes_through_a_forwarded_port(team):
    team.bed.play(come_from_outside, team.name)
    team.check_nothing_is_left()


def fail_to_start(namespace):
    from danaus.job.kubernetes import ImageSpec, KubernetesJob

    def check(message, container=(), where=namespace, timeout=None, **mesh):
        template = {"spec": {"containers": [{"name": "a", "image": IMAGE} | dict(container)]}}
        job = KubernetesJob(where, timeout)
        job.add_mesh("a", 1, **mesh or {"pod_template": template})
        with pytest.raises(JobError, match=message):
            job.state()
        assert not job.active

    check(
        '^Kubernetes refused to create a service: .*forbidden.* namespace "default"',
        where="default",
    )
    check("Invalid value", image_spec=ImageSpec(IMAGE), labels={"note": HOSTILE})
    check("cannot start: ErrImageNeverPull", {"image": "absent", "imagePullPolicy": "Never"})
    check("status 1: .*No module named 'absent'", {"command": ["python", "-c", "import absent"]})
    check("^gave up after 0 s: no pod in namespace", timeout=0, label_selector="a=b")


def test_a_failed_start_gives_the_scheduler_s_reason_and_leaves_no_object(team):
    team.play(fail_to_start)
    team.check_nothing_is_left()


def on_kubernetes(team, **options):
    given = {"namespace": team.name, "image": IMAGE, "volume": os.getcwd()} | options
    return ["--on", "kubernetes", *(f"--on-option={name}={value}" for name, value in given.items())]


def test_a_pod_that_cannot_be_scheduled_is_named_while_it_waits_until_ctrl_c(team, tmp_path):
    flags = (*on_kubernetes(team), "--gpus", 8, *FLAGS)
    with Run(tmp_path / "run", *flags, within=team.command) as run:
        reason = "cannot be scheduled: 0/1 nodes are available: 1 Insufficient nvidia.com/gpu"
        run.until(lambda: reason in run.output)
        run.interrupt()
        run.finish(130)
    team.check_nothing_is_left()


def test_an_allocation_ends_with_its_killed_command(team, tmp_path):
    with Run(tmp_path / "run", *on_kubernetes(team, cpu=10**6), *FLAGS, within=team.command) as run:
        run.until(lambda: team.names("pods"))
        os.killpg(run.process.pid, signal.SIGKILL)
    wait_until(lambda: not team.bed.objects(team.name))


class RunInPod(Run):
    """deploy/train.yaml, followed by a command that ends with the same status."""

    def __init__(self, team, out, *flags):
        pod = yaml.safe_load((ROOT / "deploy/train.yaml").read_text())
        (container,) = pod["spec"]["containers"]
        container["image"] = IMAGE
        container["command"][-1] = str(out).replace("$", "$$")
        container["args"] = [str(flag) for flag in flags]
        container["volumeMounts"][0]["mountPath"] = str(out.parent)
        pod["spec"]["volumes"] = [{"name": "runs", "hostPath": {"path": str(out.parent)}}]
        team.kubectl("create", "-f", "-", input=json.dumps(pod))
        team.kubectl("wait", "--for=condition=Ready", "pod/train", "--timeout=200s")
        follow = ["kubectl", "-n", team.name, "logs", "--follow", "train"]
        super().__init__(out, within=lambda _: team.bed.command(follow))


@pytest.mark.timeout(900)
def test_training_goes_on_when_a_pod_is_deleted(team, tmp_path):
    layout = ("--replicas", 2, "--hosts-per-replica", 2)
    with RunInPod(team, tmp_path / HOSTILE, *layout, *FLAGS) as run:
        run.wait_for_commit([0, 1])
        pod = run.wait_for("proc_started", role="trainer", replica=1)["host"]
        before = team.kubectl("get", "pod", pod, "-o", "jsonpath={.metadata.uid}")

        # The new pod is held back until the other replica has shown that it trains alone.
        team.bed.kubectl("cordon", "node")
        try:
            team.kubectl("delete", "pod", pod, "--wait=false")
            run.wait_for_commit([0])
        finally:
            team.bed.kubectl("uncordon", "node")
        run.wait_for("replica_moved", replica=1)
        run.wait_for_commit([0, 1])
        assert team.kubectl("get", "pod", pod, "-o", "jsonpath={.metadata.uid}") != before
        assert run.of("replica_left", replica=1)

        # With no notice at all.
        victim = run.wait_for("proc_started", role="trainer", replica=0)["host"]
        team.bed.kill_pod(team.name, victim)
        run.wait_for("replica_moved", replica=0)
        run.wait_for_commit([0, 1])
        assert not run.of("rollback")

        # The controller's guardian dies with it, so this rests on Kubernetes' own collector.
        team.bed.kill_pod(team.name, "train")
    wait_until(lambda: not team.bed.objects(team.name))
    steps = [commit["step"] for commit in run.standing_commits()]
    assert steps == list(range(1, len(steps) + 1))
    assert not list(tmp_path.rglob("pwned"))
