"""The one suite, on the stand-in of each version of each vendor."""

import pytest

from rigging import BUILD, rigged, run


@pytest.mark.parametrize(
    ("version", "build"),
    [("cuda-12", "dev"), ("cuda-13", "asan"), ("hip-5", "dev"), ("hip-7", "tsan")],
)
def test_conformance(tmp_path, version, build):
    output = run(BUILD / build / "gpu_conformance", env=rigged(version, tmp_path, build)).stdout
    assert "an_abort_ends_any_operation ok" in output
    # The oldest CUDA stand-in comes with no collective library.
    assert ("left out" in output) == (version == "cuda-12")
