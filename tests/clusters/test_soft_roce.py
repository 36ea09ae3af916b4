"""One boot of the guest serves all these tests."""

import shlex
import sys

import pytest

import soft_roce

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def outcomes():
    programs = soft_roce.ROOT / "build" / "dev"
    commands = {
        "conformance": ["env", "TEST_FABRIC=real", programs / "rma_paths"],
        "regions": ["env", "TEST_FABRIC=real", programs / "heal_rma"],
        "python": [sys.executable, soft_roce.ROOT / "tests/clusters/soft_roce_program.py"],
    }
    try:
        return soft_roce.run({key: shlex.join(map(str, words)) for key, words in commands.items()})
    except soft_roce.Unavailable as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("suite", ["conformance", "regions"])
def test_the_c_suites_pass_on_real_verbs(outcomes, suite):
    status, output = outcomes[suite]
    assert status == 0, output
    assert "using TCP" not in output


@pytest.mark.parametrize("scene", ["buffers", "heal", "allreduce"])
def test_bytes_take_the_fabric_and_a_killed_peer_is_survived(outcomes, scene):
    assert f"{scene} passed" in outcomes["python"].output, outcomes["python"].output
