import pytest

import danaus
from contract.helpers import Worker
from contract.marks import danaus_only
from contract.programs import run_program
from danaus.config import (
    ChannelTransport,
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
)

DEFAULTS = {
    "enable_log_forwarding": False,
    "enable_file_capture": False,
    "tail_log_lines": 0,
    "prefix_with_rank": True,
    "message_delivery_timeout": "30s",
    "host_spawn_ready_timeout": "30s",
    "mesh_proc_spawn_max_idle": "30s",
    "actor_spawn_max_idle": "30s",
    "supervision_watchdog_timeout": "2m",
    "get_proc_state_max_idle": "1m",
    "stop_actor_timeout": "10s",
    "process_exit_timeout": "10s",
    "cleanup_timeout": "3s",
    "mesh_terminate_timeout": "10s",
    "mesh_orphan_timeout": "1m",
    "mesh_attach_config_timeout": "1m",
    "message_ack_time_interval": "500ms",
    "codec_max_frame_length": 10 * 2**30,
    "rdma_allow_tcp_fallback": True,
    "rdma_disable_ibverbs": False,
}


def test_defaults(tmp_path):
    def program(defaults):
        assert {key: get_global_config()[key] for key in defaults} == defaults

    run_program(program, tmp_path, defaults=DEFAULTS)


def test_the_functions_are_on_the_package_root_too():
    for function in (
        configure,
        configured,
        get_global_config,
        get_runtime_config,
        clear_runtime_config,
    ):
        assert getattr(danaus, function.__name__) is function


def test_the_environment_beats_overrides_which_beat_defaults(tmp_path):
    def program():
        def show():
            print(*map(get_global_config().get, ("message_delivery_timeout", "cleanup_timeout")))

        show()
        configure(message_delivery_timeout="7s", cleanup_timeout="7s")
        show()
        clear_runtime_config()
        show()

    env = {"HYPERACTOR_MESSAGE_DELIVERY_TIMEOUT": "90s"}
    assert run_program(program, tmp_path, env=env).stdout == "1m 30s 3s\n1m 30s 7s\n1m 30s 3s\n"


def test_configured_nests_and_restores_even_after_an_error():
    before = get_global_config()
    with configured(tail_log_lines=5) as outer:
        with pytest.raises(KeyError), configured(tail_log_lines=6, prefix_with_rank=False) as inner:
            raise KeyError
        assert (inner["tail_log_lines"], inner["prefix_with_rank"]) == (6, False)
        assert get_global_config() == outer
        assert get_runtime_config()["tail_log_lines"] == 5
    assert get_global_config() == before


@danaus_only("returns every setting from get_runtime_config")
def test_the_runtime_config_holds_only_overrides():
    with configured(tail_log_lines=5):
        assert "rdma_disable_ibverbs" not in get_runtime_config()


def test_overrides_reach_only_procs_spawned_afterwards(new_procs):
    def lines(procs):
        worker = procs.spawn("worker", Worker)
        return worker.run.call_one(lambda: get_global_config()["tail_log_lines"]).get()

    earlier = new_procs()
    earlier.initialized.get()
    with configured(tail_log_lines=5):
        assert (lines(earlier), lines(new_procs())) == (0, 5)


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        ("300s", "5m"),
        ("5sec", "5s"),
        ("1h 30m", "1h 30m"),
        ("1500ms", "1s 500ms"),
        ("1.5h3days", "3days 1h 30m"),
        ("0s", "0s"),
    ],
)
def test_durations_read_back_normalised(given, normal):
    with configured(mesh_attach_config_timeout=given) as merged:
        assert merged["mesh_attach_config_timeout"] == normal


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"no_such_key": 1}, ValueError),
        ({"default_transport": "pigeon"}, ValueError),
        ({"default_transport": 3}, TypeError),
        ({"enable_file_capture": 1}, TypeError),
        ({"tail_log_lines": "5"}, TypeError),
        ({"tail_log_lines": -1}, TypeError),
        *(({"cleanup_timeout": bad}, TypeError) for bad in (3, None, "", "3", "-3s", "3 moons")),
    ],
)
def test_bad_settings(settings, error):
    with pytest.raises(error):
        configure(**settings)


def test_keys_for_other_implementations_are_stored():
    with configured(max_cast_fanout=4, default_transport=ChannelTransport.Unix) as merged:
        assert merged["max_cast_fanout"] == 4
