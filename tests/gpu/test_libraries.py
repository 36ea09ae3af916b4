"""Which libraries get loaded, and the vendors' real ones on a machine with no GPU."""

import os
import re
import shutil
from pathlib import Path

import pytest

import danaus
from rigging import NEWEST, VENDOR, evaluate, rigged, run, standins

VENDORS_LIBRARIES = re.compile(r"lib(cuda|nccl|amdhip|rccl|hsa|ibverbs|standin)")
OPEN = """
    from danaus import _device
    try:
        result = _device.open()
    except (OSError, ValueError) as error:
        result = f"{type(error).__name__}: {error}"
"""
# With the stub on the path a real driver is not found, and this hides AMD's real devices.
NO_DEVICE = {"GPU_PLATFORM": "", "ROCR_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}


def test_nothing_links_a_vendors_library():
    package = Path(danaus.__file__).parent
    built = [*package.glob("*.so"), package / "danaus-agent"]
    listing = run("readelf", "--dynamic", *built, env={}).stdout
    assert "libssl" in listing and not VENDORS_LIBRARIES.search(listing)


@pytest.mark.parametrize("version", NEWEST)
def test_importing_starts_no_driver(tmp_path, version):
    source = """
        import danaus.actor, danaus.rdma, danaus.ft, danaus.cli.doctor, danaus._gpu.masks
        from danaus import _collective, _device
        _collective.Group()
        result = _device.in_use(), mapped()
    """
    in_use, mapped = evaluate(source, rigged(version, tmp_path))
    assert not in_use and not any(map(VENDORS_LIBRARIES.search, mapped))


@pytest.mark.parametrize(
    ("version", "file", "start"),
    [("cuda-13", "libcuda.so.1", "cuInit"), ("hip-7", "libamdhip64.so.7", "hipInit")],
)
def test_a_driver_is_in_use_once_torch_has_started_it(tmp_path, version, file, start):
    source = f"""
        import ctypes, os
        from danaus import _device
        driver = ctypes.CDLL("{file}")
        result = [_device.in_use(), _device.in_use()]
        driver.{start}(0)
        result.append(_device.in_use())
        if not os.fork():
            try:
                _device.open()
            except OSError as error:
                os._exit(0 if "forked" in str(error) and not _device.in_use() else 1)
            os._exit(2)
        result.append(os.wait()[1])
    """
    assert evaluate(source, rigged(version, tmp_path, GPU_PLATFORM="")) == [False, False, True, 0]


def test_the_real_hip_has_all_our_symbols_and_no_device():
    source = f"""
    import ctypes
    from danaus import _device
    hip = ctypes.CDLL("{VENDOR}/conda/lib/libamdhip64.so.6")
    assert not _device.in_use()
    {OPEN}
    result = result, _device.in_use()
    """
    reason, in_use = evaluate(source, NO_DEVICE | {"GPU_PLATFORM": "rocm"})
    assert reason == f"OSError: rocm: {VENDOR}/conda/lib/libamdhip64.so.6 finds no device"
    assert not in_use


def test_hip_is_found_under_rocm_path():
    reason = evaluate(OPEN, NO_DEVICE | {"GPU_PLATFORM": "rocm", "ROCM_PATH": f"{VENDOR}/conda"})
    assert "finds no device" in reason


def test_nvidias_stub_of_the_oldest_driver_has_all_our_symbols(tmp_path):
    (stub,) = VENDOR.glob("conda/targets/*/lib/stubs/libcuda.so")
    (tmp_path / "libcuda.so.1").symlink_to(stub)
    reason = evaluate(OPEN, {"GPU_PLATFORM": "cuda", "LD_LIBRARY_PATH": str(tmp_path)})
    # CUDA_ERROR_STUB_LIBRARY, from the first call.
    assert "cannot tell its version" in reason and "(error 34)" in reason


def test_the_real_nccl_loads_and_reports_no_device(tmp_path):
    """It is asked for a communicator on a stand-in's GPU, which its own runtime does not find."""
    source = """
        from danaus import _device
        result = _device.collective_library("rocm")
        try:
            _device.try_out(0, "collective")
        except OSError as error:
            result["error"] = str(error)
    """
    # Under RCCL's name, so that NVIDIA's runtime never meets a stand-in for its driver.
    (tmp_path / "librccl.so.1").symlink_to(VENDOR / "nccl/lib/libnccl.so.2")
    path = f"{tmp_path}:{standins('hip-7')}"
    quiet = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_RAS_ENABLE": "0", "CUDA_VISIBLE_DEVICES": "-1"}
    env = rigged("hip-7", tmp_path, LD_LIBRARY_PATH=path, HIP_VISIBLE_DEVICES="0", **quiet)
    library = evaluate(source, env)
    assert (library["version"], library["shrinks"]) == ("2.30.7", True)
    assert "unhandled cuda error" in library["error"]


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("cpu", "OSError: GPU_PLATFORM is cpu"),
        ("tpu", 'ValueError: GPU_PLATFORM must be cuda, rocm or cpu, not "tpu"'),
        ("", "cuda"),
        ("cuda", "cuda"),
        ("rocm", "rocm"),
    ],
)
def test_gpu_platform_overrides_detection(platform, expected):
    both = os.pathsep.join(str(standins(version)) for version in NEWEST)
    result = evaluate(OPEN, {"GPU_PLATFORM": platform, "LD_LIBRARY_PATH": both})
    assert (result["platform"] if isinstance(result, dict) else result) == expected


@pytest.mark.parametrize("first", ["import torch", "pass"])
def test_the_one_copy_that_is_mapped_is_torchs(tmp_path, first):
    """This torch has only its libraries, under the unversioned names of a ROCm wheel. The machine
    has other copies, and a CUDA driver."""
    torch = tmp_path / "torch"
    torch.mkdir()
    shutil.copy(standins("hip-7") / "libamdhip64.so.7", torch / "libamdhip64.so")
    shutil.copy(standins("hip-7") / "librccl.so.1", torch / "librccl-0a1b2c3d.so")
    (torch / "version.py").write_text("cuda, hip = None, '7.2'")
    (torch / "__init__.py").write_text(
        "import ctypes, glob\nfor path in glob.glob(__path__[0] + '/*.so'): ctypes.CDLL(path)"
    )
    source = f"""
        {first}
        from danaus import _device, _gpu
        driver = _gpu.open_driver()
        library = _device.collective_library(driver["platform"])
        import torch
        result = [driver["library"], library["library"]], mapped()
    """
    both = os.pathsep.join(str(standins(version)) for version in NEWEST)
    env = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": both, "GPU_PLATFORM": ""}
    used, mapped = evaluate(source, env)
    assert used == [str(torch / "libamdhip64.so"), str(torch / "librccl-0a1b2c3d.so")]
    assert [path for path in mapped if re.search("libamdhip|librccl|libcuda", path)] == used
