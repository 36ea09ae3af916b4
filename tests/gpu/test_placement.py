"""Each proc gets its GPU, whatever the scheduler's masks and the template's imports."""

import json

import pytest

from rigging import NEWEST, evaluate, rigged
from running import Run

SCRIPT = """
import json, os, sys
from danaus import _device

names = [device["name"] for device in _device.open()["devices"]]
local_rank, replica = int(os.environ["LOCAL_RANK"]), os.environ["REPLICA_GROUP_ID"]
with open(f"{sys.argv[1]}/{replica}-{local_rank}.json", "w") as file:
    json.dump([int(names[local_rank][-1]), os.environ["NCCL_SOCKET_IFNAME"]], file)
"""


def masks(rocr=None, hip=None, cuda=None):
    given = {"ROCR": rocr, "HIP": hip, "CUDA": cuda}
    return {f"{name}_VISIBLE_DEVICES": mask for name, mask in given.items() if mask is not None}


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


@pytest.fixture
def without_torch(tmp_path):
    """Importing it would take most of these tests' time."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("version", "inherited", "procs", "expected"),
    [
        ("hip-7", masks(rocr="4,5,6,7"), 1, [4, 5, 6, 7]),
        ("hip-7", masks(rocr="4,5,6,7", cuda="4,5,6,7"), 2, [4, 5, 6, 7]),
        ("hip-7", masks(rocr="4,5,6,7", hip="3,1", cuda="0"), 1, [7, 5, 7, 5]),
        ("cuda-13", masks(rocr="2,3,5", cuda="2,3,5"), 2, [2, 3, 5, 2]),
        ("cuda-13", {}, 2, [0, 1, 2, 3]),
    ],
    ids=["rocr", "slurm", "stacked", "cuda", "none"],
)
def test_four_procs_of_a_launch(tmp_path, without_torch, version, inherited, procs, expected):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    env = rigged(version, tmp_path) | inherited | without_torch
    flags = ("--replicas", 4 // procs, "--procs", procs, script, tmp_path)
    with Run(tmp_path / "run", *flags, command="launch", env=env) as run:
        run.finish()
    assert reports(tmp_path) == [[gpu, "=lo"] for gpu in expected]


@pytest.mark.parametrize("version", NEWEST)
def test_a_preload_that_starts_the_driver_is_left_to_the_script(tmp_path, without_torch, version):
    (tmp_path / "eager.py").write_text("from danaus import _device\n_device.open()")
    (tmp_path / "idle.py").touch()
    before = "import sys; assert 'idle' in sys.modules; import eager"
    (script := tmp_path / "script.py").write_text(before + SCRIPT)
    flags = ("--replicas", 3, "--preload", "eager", "--preload", "idle", script, tmp_path)
    env = rigged(version, tmp_path) | without_torch
    with Run(tmp_path / "run", *flags, command="launch", env=env) as run:
        run.finish()
    assert [gpu for gpu, _ in reports(tmp_path)] == [0, 1, 2]


@pytest.mark.parametrize("hidden", [masks(cuda="-1"), masks(rocr=""), masks(cuda="NoDevFiles")])
def test_a_mask_that_hides_all_still_does(tmp_path, hidden):
    source = "from danaus._gpu import masks; result = masks.narrowed(3, 2)"
    assert evaluate(source, rigged("hip-7", tmp_path) | hidden) == masks(hip="-1", cuda="-1")


@pytest.mark.parametrize("version", NEWEST)
def test_procs_start_from_spares_if_an_import_starts_the_driver(tmp_path, version):
    (tmp_path / "eager.py").write_text("from danaus import _device\n_device.open()")
    source = """
        from danaus.actor import Actor, endpoint, this_host

        class User(Actor):
            @endpoint
            def use(self):
                import sys
                from danaus import _device
                assert "eager" in sys.modules
                _device.try_out(0, "copy")
                return True

        procs = this_host().spawn_procs({"gpus": 3}, preload=("eager",))
        result = list(procs.spawn("user", User).use.call().get().values())
    """
    assert evaluate(source, rigged(version, tmp_path, PYTHONPATH=str(tmp_path))) == [True] * 3


@pytest.mark.parametrize(
    ("built", "gpus", "flags", "complaint"),
    [
        ("rocm", "2", {"procs": 4}, "--procs 4 needs a GPU for each, and there are 2"),
        ("rocm", "8", {"model": "llama3-1b"}, "does not fit on a GPU: 1 procs x (4.6 weights + "),
        ("rocm", "8", {"model": "llama3-1b", "procs": 4, "replicas": 2}, None),
        ("rocm", "4", {"model": "llama3-1b", "procs": 4, "replicas": 2}, "on a GPU: 2 procs x"),
        ("rocm", "0", {}, "GPU_PLATFORM is rocm, but there is no GPU"),
        ("cpu", "8", {}, "GPU_PLATFORM is rocm, but torch was built for cpu"),
    ],
)
def test_a_run_must_fit_its_gpus(tmp_path, without_torch, built, gpus, flags, complaint):
    source = f"""
        from pathlib import Path
        from danaus import _gpu
        from danaus.errors import UsageError
        from danaus.train import memory, settings

        _gpu.torch_platform, memory.available = lambda: {built!r}, lambda: 1 << 40
        try:
            result = memory.check_fit(settings.Settings.of(Path("run"), **{flags}))
        except UsageError as error:
            result = str(error)
    """
    result = evaluate(source, rigged("hip-7", tmp_path, STANDIN_GPUS=gpus) | without_torch)
    assert complaint in result if complaint else result is None
