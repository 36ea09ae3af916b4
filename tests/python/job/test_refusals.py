"""What is refused before any scheduler is asked. tests/clusters has the real ones."""

import sys
from pathlib import Path

import pytest

from danaus.job import JobError, SkyPilotJob, SlurmJob, allocate
from danaus.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob

IMAGE = ImageSpec("danaus")
TEMPLATE = {"spec": {"containers": [{"name": "a", "image": "danaus"}]}}


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "key"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setitem(sys.modules, "sky", None)


def test_a_missing_sbatch_is_named_and_nothing_is_left():
    job = SlurmJob({"a": 1}, log_dir="logs")
    with pytest.raises(JobError, match=r"^sbatch is not on the PATH"):
        job.state()
    assert not job.active
    assert not list(Path("logs").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"job_name": "a\n#SBATCH --uid=0"}, "line break"),
        ({"log_dir": "a\nb"}, "line break"),
        ({"log_dir": "a\\b"}, "backslash"),
        ({"slurm_args": ["--comment=a\rb"]}, "line break"),
        ({"slurm_args": ["--a;b"]}, "not an option"),
        ({"slurm_args": ["--qos=a", "b"]}, "'b' is not an option"),
        ({"meshes": {"a": 0}}, "at least 1, not 0"),
        ({"monarch_port": 1 << 16}, "a port is"),
    ],
)
def test_slurm_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        SlurmJob(**{"meshes": {"a": 1}} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"name": name}, "cannot name") for name in ("", "A", "a-b", "1a", "a\n", "a" * 64)),
        ({"image_spec": IMAGE, "pod_template": TEMPLATE}, "not both"),
        ({"image_spec": IMAGE, "label_selector": "a=b"}, "exist already"),
        ({"pod_template": TEMPLATE, "pod_rank_label": "rank"}, "exist already"),
        ({"labels": {}}, "need an image_spec"),
        ({"pod_template": {"spec": {}}}, "list of containers"),
        ({"port": 0}, "cannot be 0"),
    ],
)
def test_kubernetes_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        KubernetesJob("team").add_mesh(**{"name": "a", "num_replicas": 1} | arguments)


def test_a_broken_kubeconfig_is_one_message():
    Path("config").write_text("clusters: [")
    job = KubernetesJob("team", kubeconfig=KubeConfig.from_path("config"))
    job.add_mesh("a", 1, image_spec=IMAGE)
    with pytest.raises(JobError, match=r"^cannot find a Kubernetes cluster: [^\n]*line 1"):
        job.state()
    assert not job.active


def test_a_missing_sdk_names_the_extra():
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'danaus\[skypilot\]'"):
        SkyPilotJob({"a": 1})


@pytest.mark.parametrize(
    ("on", "options", "message"),
    [
        ("lsf", {}, "not from 'lsf'"),
        ("process", {"image": "a"}, "process has no option 'image'; it has: timeout"),
        ("process", {"timeout": "soon"}, "the option timeout: 'soon' is not a duration"),
        ("slurm", {"nodes": "2"}, "for Danaus to set"),
        ("slurm", {"exclusive": "maybe"}, "yes or no"),
        ("slurm", {"comment": "a\nb"}, "line break"),
        ("slurm", {}, "sbatch is not on the PATH"),
        ("kubernetes", {}, "needs the option image"),
        ("kubernetes", {"image": "a"}, "the pods would not see"),
        ("kubernetes", {"image": "a", "volume": "claim:/elsewhere"}, "the pods would not see"),
        ("kubernetes", {"image": "a", "volume": "claim"}, "CLAIM:/PATH"),
        ("kubernetes", {"template": "absent.yaml"}, "absent.yaml: No such file"),
        ("skypilot", {}, r"pip install 'danaus\[skypilot\]'"),
    ],
)
def test_allocate_refuses(on, options, message):
    with pytest.raises((ValueError, JobError), match=message), allocate(on, 1, options=options):
        pass
