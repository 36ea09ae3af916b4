"""What `danaus.config` does beyond the contract."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from danaus import _durations
from danaus.config import ChannelTransport, configure, get_global_config, get_runtime_config
from properties import examples


@examples(100)
@given(st.integers(0, 10**18))
def test_a_written_duration_reads_back(nanoseconds):
    assert _durations.parse(_durations.write(nanoseconds)) == nanoseconds


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("cleanup_timeout", "90s", "1m 30s"),
        ("prefix_with_rank", "False", False),
        ("tail_log_lines", "12", 12),
        ("default_transport", "tcp", ChannelTransport.TcpWithHostname),
    ],
)
def test_each_setting_has_an_environment_variable(monkeypatch, key, text, value):
    monkeypatch.setenv(f"DANAUS_{key.upper()}", text)
    assert get_global_config()[key] == value


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("DANAUS_TAIL_LOG_LINES", "many")
    with pytest.raises(ValueError, match="DANAUS_TAIL_LOG_LINES=many"):
        get_global_config()


def test_a_misspelt_key_gets_a_hint_and_changes_nothing():
    before = get_runtime_config()
    with pytest.raises(ValueError, match="did you mean 'cleanup_timeout'"):
        configure(tail_log_lines=3, cleanup_timout="1s")
    assert get_runtime_config() == before
