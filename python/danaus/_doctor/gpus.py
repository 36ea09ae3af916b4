"""The driver, each GPU, the collective library, and whether torch was built for them."""

import os
from collections.abc import Iterator
from typing import Any

from danaus import _gpu
from danaus._doctor import Finding, Status, gpu_trials
from danaus._gpu import masks, survey

_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_LOSSES = {
    "virtual": "no virtual memory",
    "share": "no sharing between processes",
    "dmabuf": "no dmabuf, so RDMA needs a peer-memory module or passes through the host",
}
_RESET = "See the kernel's log, and nvidia-smi or amd-smi: the GPU may need a reset."


def examine(timeout: float) -> Iterator[Finding]:
    platform = _gpu.platform()
    told = survey.ask(gpu_trials.__name__, masks.mended(), timeout)
    if "driver" not in told:
        yield _no_driver(platform, told)
        return
    driver = told["driver"]
    facts = {name: driver[name] for name in ("platform", "version", "library")}
    detail = "{platform} {version}, from {library}".format(**facts)
    yield Finding("driver", "ok", detail, facts=facts)
    for index, device in enumerate(driver["devices"]):
        yield _gpu_finding(index, device, told)
    yield _library(told)
    yield _torch(driver["platform"])


def _no_driver(platform: str, told: dict[str, Any]) -> Finding:
    if "no_driver" not in told:
        return Finding("driver", "failed", f"it did not start: {told['ended']}", _RESET)
    if platform == "cpu" and not _has_unused_device():
        return Finding("driver", "absent", f"no GPU: {told['no_driver']}")
    if set_masks := [f"{name}={os.environ[name]}" for name in _MASKS if name in os.environ]:
        advice = f"Check that {' and '.join(set_masks)} leaves a GPU of this machine."
    else:
        advice = (
            "Install the driver's library (libcuda.so.1, or ROCm's libamdhip64 under ROCM_PATH), "
            "and let this user open /dev/nvidia* or /dev/kfd. GPU_PLATFORM=cpu does without."
        )
    return Finding("driver", "failed", told["no_driver"], advice)


def _has_unused_device() -> bool:
    return "GPU_PLATFORM" not in os.environ and bool(_gpu.present())


def _outcome(told: dict[str, Any], trial: str) -> str | None:
    flaw: str | None = told.get(trial, f"not tried: {told.get('ended')}")
    return flaw


def _gpu_finding(index: int, device: dict[str, Any], told: dict[str, Any]) -> Finding:
    flaws = {what: _outcome(told, f"{what} {index}") for what in ("copy", *_LOSSES)}
    detail = f"{device['name']}, {device['memory'] / 2**30:.0f} GiB, at {device['pci']}"
    status: Status = "ok"
    advice = " ".join(
        f"It has {loss}: {flaws[what]}." for what, loss in _LOSSES.items() if flaws[what]
    )
    if flaws["copy"]:
        status, detail, advice = "failed", f"{detail}: {flaws['copy']}", _RESET
    elif advice:
        status = "warning"
    return Finding(f"gpu {index}", status, detail, advice, device | {"flaws": flaws})


def _library(told: dict[str, Any]) -> Finding:
    fallback = "Until then, gradients go between replicas through the host."
    if "library" not in told:
        advice = f"Install NCCL or RCCL 2.25 or newer, as torch's wheels do. {fallback}"
        return Finding("collectives", "warning", told.get("no_library") or told["ended"], advice)
    library = told["library"]
    detail = "{name} {version}, from {library}".format(**library)
    if flaw := _outcome(told, "collective 0"):
        advice = f"Run again with NCCL_DEBUG=INFO NCCL_DEBUG_FILE=nccl.log. {fallback}"
        return Finding("collectives", "failed", f"{detail}: {flaw}", advice, library)
    return Finding("collectives", "ok", detail, facts=library)


def _torch(platform: str) -> Finding:
    built = _gpu.torch_platform()
    if built == platform:
        return Finding("torch", "ok", f"built for {built}")
    detail = f"built for {built}, so training uses no GPU" if built else "not installed"
    return Finding("torch", "warning", detail, f"Install a torch that is built for {platform}.")
