"""Device memory over libibverbs, with a stand-in for each."""

import pytest

from rigging import BUILD, NEWEST, rigged, run


@pytest.mark.parametrize("version", NEWEST)
def test_device_memory_goes_by_dmabuf_or_peer_memory_or_says_why_not(tmp_path, version):
    said = run(BUILD / "dev" / "gpu_verbs", env=rigged(version, tmp_path)).stderr
    assert "takes GPU memory neither as a dmabuf nor as peer memory" in said
