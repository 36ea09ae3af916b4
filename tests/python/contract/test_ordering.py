"""M1: one sender's messages reach each actor once and in order, whatever carries them."""

from hypothesis import given
from hypothesis import strategies as st

from danaus.actor import Actor, Channel, endpoint, send
from properties import examples

ADVERBS = ("call", "call_one", "choose", "broadcast", "stream", "send")
INDICES = (0, 1, slice(None), slice(1, 2), slice(0, 2, 2))
# On both sides of the size at which a message leaves the ring for a segment of its own.
PADDINGS = (0, 0, 0, 3_000, 70_000, 1_500_000)

messages = st.lists(
    st.tuples(
        st.sampled_from(ADVERBS),
        st.sampled_from(("first", "second")),
        st.fixed_dictionaries({"rows": st.sampled_from(INDICES), "gpus": st.sampled_from(INDICES)}),
        st.sampled_from(PADDINGS),
    ),
    min_size=10,
    max_size=60,
)


class SyncRecorder(Actor):
    def __init__(self):
        self.seen = []

    @endpoint
    def first(self, number, padding):
        self.seen.append(number)

    @endpoint
    def second(self, number, padding):
        self.seen.append(number)

    @endpoint
    def recall(self):
        return self.seen


class AsyncRecorder(Actor):
    def __init__(self):
        self.seen = []

    @endpoint
    async def first(self, number, padding):
        self.seen.append(number)

    @endpoint
    async def second(self, number, padding):
        self.seen.append(number)

    @endpoint
    async def recall(self):
        return self.seen


def ranks_of(dims):
    rows, gpus = (
        range(2)[i] if isinstance(i, slice) else [i] for i in (dims["rows"], dims["gpus"])
    )
    return {2 * row + gpu for row in rows for gpu in gpus}


@examples(30)
@given(recorder=st.sampled_from((SyncRecorder, AsyncRecorder)), messages=messages)
def test_order_holds_under_any_mix_of_adverbs_and_slices(procs, recorder, messages):
    recorders = procs.spawn("recorders", recorder)
    port, receiver = Channel.open()
    replies = []
    for number, (adverb, method, dims, padding) in enumerate(messages):
        view = recorders.slice(**dims)
        target, args = getattr(view, method), (number, bytes(padding))
        if adverb == "send":
            send(target, args, {}, port)
            replies += [receiver.recv() for _ in range(len(view))]
        elif adverb == "stream":
            replies += target.stream(*args)
        elif adverb == "broadcast":
            target.broadcast(*args)
        else:
            adverb = "call" if adverb == "call_one" and len(view) > 1 else adverb
            replies.append(getattr(target, adverb)(*args))
    seen = recorders.recall.call().get().values()
    for reply in replies:
        reply.get()
    recorders.stop().get()

    assert all(numbers == sorted(set(numbers)) for numbers in seen)
    for number, (adverb, _, dims, _) in enumerate(messages):
        reached = {rank for rank, numbers in enumerate(seen) if number in numbers}
        assert reached <= ranks_of(dims)
        assert len(reached) == (1 if adverb == "choose" else len(ranks_of(dims)))
