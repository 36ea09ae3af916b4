"""Shows that the simulator bites: breaks one rule at a time, and expects a seed to name it."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
COMPILE = [
    "cc",
    "-O1",
    "-D_GNU_SOURCE",
    '-DDANAUS_VERSION=""',
    f"-I{ROOT}/include",
    f"-I{ROOT}/src",
]
SEEDS = 1000


class Mutation(NamedTuple):
    invariant: str
    what: str
    file: str
    old: str
    new: str


MUTATIONS = [
    Mutation(
        "Q1",
        "decide with one replica's votes missing",
        "quorum.c",
        "lighthouse->voter_count < lighthouse->member_count",
        "lighthouse->voter_count + (lighthouse->commits > 0) < lighthouse->member_count",
    ),
    Mutation("Q1", "overlook a vote against", "decide.c", "ok &= vote->ok &&", "ok &="),
    Mutation(
        "Q1",
        "send a decision before saving it",
        "lighthouse.c",
        "if (lighthouse->needs_save) {",
        "dn_publish(lighthouse, outlet); if (lighthouse->needs_save) {",
    ),
    Mutation("Q1", "overlook digests", "decide.c", "ok = digests_agree(lighthouse, rank);", ";"),
    Mutation(
        "Q2",
        "evict the last holder for silence",
        "watch.c",
        "bool responsive_holder = false;",
        "bool responsive_holder = true;",
    ),
    Mutation("Q2", "go on with no holder", "quorum.c", "lose_state(lighthouse);", ";"),
    Mutation(
        "Q2",
        "count a joiner as a holder on admission",
        "quorum.c",
        "replica->phase = DN_INSIDE;",
        "replica->phase = DN_INSIDE; dn_replica_hold(lighthouse, replica);",
    ),
    Mutation(
        "Q3",
        "count a vote of an old epoch",
        "lighthouse.c",
        "vote.epoch != lighthouse->epoch ||",
        "",
    ),
    Mutation(
        "Q3",
        "let an evicted incarnation connect again",
        "lighthouse.c",
        "if (incarnation > slot->incarnation) return start_replica",
        "if (incarnation > slot->incarnation || !slot->replica) return start_replica",
    ),
    Mutation(
        "Q3",
        "confirm a membership without asking",
        "member.c",
        "member->confirmations_asked++;",
        "member->confirmations = ++member->confirmations_asked;",
    ),
    Mutation(
        "Q4",
        "count a replica as healed when one rank is",
        "lighthouse.c",
        "++replica->healed_ranks == lighthouse->ranks",
        "true",
    ),
    Mutation(
        "Q5",
        "drop a dead replica's microbatches",
        "roster.c",
        "dn_ledger_take_back(&lighthouse->ledger, &replica->lease);",
        "",
    ),
    Mutation(
        "Q5",
        "leave leases out of a checkpoint",
        "deal.c",
        "dn_batches_add_all(&position.ledger.queue, &replica->lease);",
        "",
    ),
    Mutation(
        "Q5",
        "leave the queue out of the state file",
        "snapshot.c",
        "dn_code_batches(codec, &lighthouse->ledger.queue);",
        "",
    ),
    Mutation("Q6", "overlook a non-finite gradient", "decide.c", "&& !vote->nonfinite;", ";"),
    Mutation("Q6", "retry a microbatch for ever", "decide.c", "twice != DN_NO_BATCH", "false"),
    Mutation(
        "Q6",
        "blame a replica before the retry",
        "decide.c",
        "first_suspect(lighthouse, replica) == DN_NO_BATCH",
        "true",
    ),
]


def mutate(mutation: Mutation) -> str:
    pattern = r"\s+".join(map(re.escape, mutation.old.split()))
    source = (ROOT / "src/quorum" / mutation.file).read_text()
    mutant, count = re.subn(pattern, mutation.new, source)
    if count != 1:
        sys.exit(f"{mutation.file} has `{mutation.old}` {count} times, not once")
    return mutant


def build(folder: Path, *sources: Path) -> Path:
    """`sources` come before the archive, and so replace its own."""
    program = folder / "simulation"
    libraries = [folder / "libquorum.a", "-lssl", "-lcrypto", "-pthread"]
    subprocess.run([*COMPILE, "-w", *sources, *libraries, "-o", program], check=True)
    return program


def simulate(program: Path, invariant: str | None = None) -> str:
    """Gives the verdict, passing over seeds in which another invariant breaks first."""
    first = 0
    while True:
        result = subprocess.run(
            [program, str(SEEDS - first), str(first)], capture_output=True, text=True
        )
        verdict = (result.stdout + result.stderr).splitlines()[-1]
        broken = re.match(r"seed (\d+) breaks (\w+)", verdict)
        if not broken or invariant in (None, broken[2]):
            return verdict
        first = int(broken[1]) + 1


def main() -> int:
    here = Path(__file__).parent
    sources = [path for part in ("base", "link", "quorum") for path in ROOT.glob(f"src/{part}/*.c")]
    sources += [here / f"{name}.c" for name in ("world", "trainer", "oracle", "test_simulation")]
    missed = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([*COMPILE, "-c", *sources], cwd=folder, check=True)
        subprocess.run(["ar", "rcs", "libquorum.a", *folder.glob("*.o")], cwd=folder, check=True)
        if "keep Q1 to Q6" not in (verdict := simulate(build(folder))):
            sys.exit(f"with no mutation: {verdict}")
        for mutation in MUTATIONS:
            mutant = folder / mutation.file
            mutant.write_text(mutate(mutation))
            verdict = simulate(build(folder, mutant), mutation.invariant)
            caught = f"breaks {mutation.invariant}:" in verdict
            missed += not caught
            print(f"{'caught' if caught else 'MISSED'}  {mutation.what}: {verdict}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
