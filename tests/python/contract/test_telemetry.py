import asyncio

import pytest

from danaus.actor import get_meter, span, traced


def test_a_span_lets_errors_through():
    with pytest.raises(KeyError), span("work"):
        raise KeyError


def test_traced_functions_keep_their_kind_name_and_result():
    @traced
    def double(number):
        return 2 * number

    @traced(name="custom")
    async def triple(number):
        return 3 * number

    assert (double.__name__, double(2)) == ("double", 4)
    assert asyncio.iscoroutinefunction(triple)
    assert asyncio.run(triple(number=2)) == 6


def test_the_meter_is_process_wide():
    meter = get_meter()
    meter.create_counter("steps").add(1, attributes={"phase": "train"})
    meter.create_up_down_counter("queued").add(-1)
    meter.create_histogram("seconds").record(0.5)
    assert get_meter() is meter
