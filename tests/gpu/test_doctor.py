"""`danaus doctor`, with stand-ins for the GPUs and mocks for the schedulers."""

import http.server
import json
import sys
import threading

import pytest

from rigging import NEWEST, PLATFORMS, rigged, run


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """It finds no scheduler but what a test puts in `tmp_path`."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    closed = {"PATH": str(tmp_path), "KUBECONFIG": str(tmp_path / "kubeconfig"), "NO_PROXY": "*"}

    def examine(env, *flags, status=0):
        command = (sys.executable, "-m", "danaus", "doctor", *flags)
        output = run(*command, env=closed | env, status=status).stdout
        if "--json" not in flags:
            return output
        report = json.loads(output)
        assert (report["format"], report["ok"]) == (1, status == 0)
        return {finding["subject"]: finding for finding in report["findings"]}

    return examine


def test_having_nothing_is_no_fault(doctor):
    lines = doctor({"GPU_PLATFORM": "cpu"}).splitlines()
    assert lines[0].split() == "absent driver no GPU: GPU_PLATFORM is cpu".split()  # noqa: SIM905
    for subject in ("rdma", "locked memory", "shared memory", "slurm", "kubernetes", "skypilot"):
        assert any(line[9:].startswith(subject) for line in lines)


@pytest.mark.parametrize("version", NEWEST)
def test_gpus_are_tried(doctor, tmp_path, version):
    found = doctor(rigged(version, tmp_path, STANDIN_GPUS="2"), "--json")
    assert found["driver"]["facts"]["platform"] == PLATFORMS[version]
    assert found["gpu 1"]["detail"] == "Stand-in 1, 16 GiB, at 0000:1b:00.0"
    assert [found[name]["status"] for name in ("gpu 0", "gpu 1", "collectives")] == ["ok"] * 3
    assert "gpu 2" not in found


def test_what_can_be_done_without_is_a_warning(doctor, tmp_path):
    found = doctor(rigged("cuda-12", tmp_path, STANDIN_GPUS="1", STANDIN_NO_DMABUF="1"), "--json")
    assert found["gpu 0"]["status"] == found["collectives"]["status"] == "warning"
    assert "open kernel modules" in found["gpu 0"]["advice"]
    assert "libnccl.so.2" in found["collectives"]["detail"]


def test_a_mask_that_leaves_no_gpu_is_named(doctor, tmp_path):
    env = rigged("hip-7", tmp_path, ROCR_VISIBLE_DEVICES="1", HIP_VISIBLE_DEVICES="2")
    assert "ROCR_VISIBLE_DEVICES=1 and HIP_VISIBLE_DEVICES=2" in doctor(env, status=1)


def test_a_driver_that_hangs_is_given_up_on(doctor, tmp_path):
    env = rigged("cuda-13", tmp_path, STANDIN_HANGS="1")
    found = doctor(env, "--json", "--timeout", "0.5", status=1)
    assert found["driver"]["detail"] == "it did not start: no answer in 0.5 s"


class _Cluster(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        names = ("major", "minor", "gitCommit", "gitTreeState", "buildDate", "goVersion")
        version = dict.fromkeys((*names, "compiler", "platform"), "") | {"gitVersion": "v1.34.3"}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(version).encode())


def test_schedulers_are_asked(doctor, tmp_path):
    sinfo = tmp_path / "sinfo"
    sinfo.write_text("#!/bin/sh\nprintf 'n1\\nn2\\nn1\\n'")
    sinfo.chmod(0o755)
    with http.server.HTTPServer(("127.0.0.1", 0), _Cluster) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        kubeconfig = {
            "clusters": [{"name": "mock", "cluster": cluster}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
            "current-context": "mock",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
        found = doctor({"GPU_PLATFORM": "cpu"}, "--json")
        server.shutdown()
    assert (found["slurm"]["detail"], found["kubernetes"]["detail"]) == (
        "2 nodes",
        "server v1.34.3",
    )

    sinfo.write_text("#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1")
    (tmp_path / "kubeconfig").write_text("{}")
    found = doctor({"GPU_PLATFORM": "cpu"}, "--json", status=1)
    assert found["slurm"]["detail"] == "Unable to contact slurm controller"
    assert found["kubernetes"]["status"] == "failed"


@pytest.mark.parametrize(
    ("env", "flags"), [({"GPU_PLATFORM": "tpu"}, ()), ({}, ("--timeout", "0"))]
)
def test_bad_input_is_refused(doctor, env, flags):
    doctor(env, *flags, status=2)
