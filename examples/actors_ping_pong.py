"""Two meshes whose members talk to each other, rank to rank, with no hop through the script."""

from danaus.actor import Actor, Channel, Port, context, endpoint, this_host


class Player(Actor):
    @endpoint
    def meet(self, team: "Player", umpire: Port[str]) -> None:
        self.me = context().actor_instance
        self.opponent = team.slice(**self.me.rank)
        self.umpire = umpire

    @endpoint
    def hit(self, strokes_left: int) -> None:
        if strokes_left:
            # Waiting for a reply here would deadlock: the opponent is about to call back.
            self.opponent.hit.broadcast(strokes_left - 1)
        else:
            self.umpire.send(f"{self.me.name} ends the rally at table {self.me.rank['tables']}")


ping = this_host().spawn_procs({"tables": 2}).spawn("ping", Player)
pong = this_host().spawn_procs({"tables": 2}).spawn("pong", Player)
umpire, results = Channel[str].open()
ping.meet.call(pong, umpire).get()
pong.meet.call(ping, umpire).get()

ping.hit.broadcast(101)
print(*sorted(results.recv().get() for _ in range(len(ping))), sep="\n")
