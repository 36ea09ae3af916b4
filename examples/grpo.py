"""GRPO in one script: a Llama learns to reverse numbers, from nothing but a reward.

    python examples/grpo.py --kill
    python examples/grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --lr 1e-5 --entropy 0 \\
        --prompt "123 backwards is 321, and {} backwards is "

Generators sample answers, scorers grade them, learners train on them, and an evaluator tries the
weights on numbers that the others never see. Any of them may die, and is restarted.
"""

import argparse
import asyncio
import hashlib
import os
import random
import signal
import warnings
from dataclasses import dataclass

import tokenizers
import torch
import transformers

from danaus.actor import Actor, concurrent_endpoint, endpoint, this_host, this_proc
from danaus.ft.coordination import LighthouseServer
from danaus.ft.deferred import DataParallel
from danaus.ft.member import Member
from danaus.rdma import RDMATcpFallbackWarning
from danaus.supervisor import supervise
from danaus.weights import Catalog, Publisher, Subscriber

DIGITS, HELD_OUT, GROUPS, GROUP_SIZE, CLIP = 3, 200, 16, 8, 0.2
NUMBERS = [f"{n:0{DIGITS}}" for n in random.Random(0).sample(range(10**DIGITS), 10**DIGITS)]
PRELOAD = ("torch._dynamo", "transformers.models.llama.modeling_llama", "danaus.ft.deferred")


@dataclass
class Rollouts:
    """One microbatch. The answers to one number, a group, are next to each other."""

    numbers: list[str]
    answers: list[str]
    tokens: torch.Tensor
    mask: torch.Tensor
    log_probs: torch.Tensor
    version: int = 0


class Policy:
    """A model and its tokenizer."""

    def __init__(self, args):
        self.prompt, self.entropy = args.prompt, args.entropy
        torch.manual_seed(args.seed)
        if args.model:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
            model = transformers.AutoModelForCausalLM.from_pretrained(args.model).float()
        else:
            letters = {c: i for i, c in enumerate(sorted({*args.prompt.format("0123456789")}))}
            spelling = tokenizers.Tokenizer(tokenizers.models.BPE(letters, merges=[]))
            spelling.decoder = tokenizers.decoders.Fuse()
            self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=spelling)
            config = transformers.LlamaConfig(
                vocab_size=len(letters),
                hidden_size=64,
                intermediate_size=128,
                num_hidden_layers=2,
                num_attention_heads=4,
                initializer_range=0.1,
            )
            model = transformers.LlamaForCausalLM(config)
        self.model = model.eval()

    def predict(self, tokens, mask, last):
        """The log-probabilities of what follows each of the `last` tokens."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = self.model(tokens, attention_mask=mask, position_ids=positions, use_cache=False)
        return output.logits[:, -last:].log_softmax(-1)

    @torch.no_grad()
    def answer(self, numbers, greedy=False):
        prompts = self.tokenizer([self.prompt.format(number) for number in numbers]).input_ids
        width = max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(row)) + row for row in prompts])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts])
        log_probs = []
        for _ in range(DIGITS):
            choices = self.predict(tokens, mask, 1)[:, 0]
            chosen = choices.argmax(1, True) if greedy else choices.exp().multinomial(1)
            log_probs.append(choices.gather(1, chosen))
            tokens = torch.cat([tokens, chosen], 1)
            mask = torch.cat([mask, torch.ones_like(chosen)], 1)
        answers = [text[:DIGITS] for text in self.tokenizer.batch_decode(tokens[:, width:])]
        return Rollouts(numbers, answers, tokens, mask, torch.cat(log_probs, 1))

    def loss(self, rollouts, advantages):
        """PPO's clipped objective, which allows for the age of the weights that sampled."""
        choices = self.predict(rollouts.tokens[:, :-1], rollouts.mask[:, :-1], DIGITS)
        log_probs = choices.gather(2, rollouts.tokens[:, -DIGITS:, None])[..., 0]
        ratio = (log_probs - rollouts.log_probs).exp()
        gains = ratio * advantages[:, None], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[:, None]
        # Without a bonus for doubt, some digits soon cease to be tried.
        entropy = -(choices.exp() * choices).sum(2)
        return -(torch.minimum(*gains) + self.entropy * entropy).mean()


def reward(number, answer):
    """The share of the digits that are right."""
    return sum(a == b for a, b in zip(reversed(number), answer, strict=False)) / DIGITS


def die_if(due, args, life):
    if due and args.kill and (life.part, life.incarnation) == (0, 1):
        os.kill(os.getpid(), signal.SIGKILL)


class Generator(Actor):
    def __init__(self, args, life, catalog):
        self.args, self.life, self.policy = args, life, Policy(args)
        self.weights = Subscriber(catalog, self.policy.model)

    @endpoint
    def generate(self, microbatch):
        """The result depends on the microbatch alone, so any generator can redo it."""
        step = microbatch // self.args.microbatches
        version = self.weights.load(max(0, step - self.args.staleness))
        die_if(step >= self.args.steps // 4, self.args, self.life)
        dice = random.Random(f"{self.args.seed} {microbatch}")
        torch.manual_seed(dice.getrandbits(63))
        numbers = dice.sample(NUMBERS[HELD_OUT:], GROUPS)
        rollouts = self.policy.answer([number for number in numbers for _ in range(GROUP_SIZE)])
        rollouts.version = version
        return rollouts


class Scorer(Actor):
    @endpoint
    def advantages(self, numbers, answers):
        """How much better each answer is than the rest of its group."""
        rewards = torch.tensor(list(map(reward, numbers, answers))).view(-1, GROUP_SIZE)
        return ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


class Feed(Actor):
    """Keeps generation `staleness` steps ahead, and each microbatch until its step commits."""

    def __init__(self, args, generators, scorers):
        self.args, self.generators, self.scorers = args, generators, scorers
        self.tasks = {}

    @concurrent_endpoint
    async def take(self, microbatch):
        size, step = self.args.microbatches, microbatch // self.args.microbatches
        wanted = range(step * size, min(step + self.args.staleness + 1, self.args.steps) * size)
        self.tasks = {n: self.tasks.get(n) or asyncio.create_task(self.make(n)) for n in wanted}
        return await self.tasks[microbatch]

    async def make(self, microbatch):
        made = await self.generators.call(lambda g: g.generate.call_one(microbatch))
        graded = self.scorers.call(lambda s: s.advantages.call_one(made.numbers, made.answers))
        return made, await graded


class Learner(Actor):
    def __init__(self, args, life, catalog, feed, lighthouse):
        self.args, self.life, self.feed, self.policy = args, life, feed, Policy(args)
        model = self.policy.model
        self.optimizer = adam = torch.optim.Adam(model.parameters(), args.lr, betas=(0.9, 0.99))
        self.member = member = Member(lighthouse, replica=life.part, incarnation=life.incarnation)
        member.register("model", model.load_state_dict, model.state_dict, shared=True)
        member.register("optimizer", adam.load_state_dict, adam.state_dict, shared=True)
        terms = {"microbatches": args.microbatches, "exact": True, "threads": args.threads}
        self.sync = DataParallel(member, model.parameters(), self.update, **terms)
        warnings.simplefilter("ignore", RDMATcpFallbackWarning)
        self.weights = Publisher(catalog, model, keep=args.staleness + 1)
        self.stalest = 0

    def forward(self, microbatch):
        with self.member.busy():
            rollouts, advantages = self.feed.take.call_one(microbatch).get()
        die_if(self.member.step >= self.args.steps // 2, self.args, self.life)
        self.stalest = max(self.stalest, self.member.step - rollouts.version)
        return self.policy.loss(rollouts, advantages), rollouts.log_probs.numel()

    def update(self, step):
        torch.nn.utils.clip_grad_norm_(self.policy.model.parameters(), 1.0)
        self.optimizer.step()

    # With an explicit port, an exception such as an eviction fails the actor, so it is restarted.
    @endpoint(explicit_response_port=True)
    def train(self, port):
        self.member.join()
        self.weights.publish(self.member.step)
        while commit := self.sync.step(self.forward):
            self.weights.publish(commit.step)
        flat = torch.nn.utils.parameters_to_vector(self.policy.model.parameters())
        digest = hashlib.sha256(flat.detach().numpy()).hexdigest()[:16]
        port.send(f"weights {digest}, from samples at most {self.stalest} steps old")


class Evaluator(Actor):
    def __init__(self, args, catalog):
        self.policy = Policy(args)
        self.weights = Subscriber(catalog, self.policy.model)

    @endpoint
    def exact_match(self, version):
        """Of that version, or the next that can be had. Every Policy starts as version 0."""
        version = version and self.weights.load(version)
        tried = self.policy.answer(NUMBERS[:HELD_OUT], greedy=True)
        return version, sum(reward(*p) == 1 for p in zip(tried.numbers, tried.answers, strict=True))


def main(args):
    def mesh(name, parts, recipe):
        def start(life):
            threads = {"OMP_NUM_THREADS": str(args.threads), "OPENBLAS_NUM_THREADS": "1"}
            return this_host().spawn_procs(preload=PRELOAD, env=threads).spawn(name, *recipe(life))

        return supervise(f"{name}s", start, parts)

    patience = {f"{kind}_timeout_ms": 300_000 for kind in ("join", "heartbeat", "hang")}
    lighthouse = LighthouseServer(
        "localhost:0", min_replicas=1, replicas=args.learners, total_steps=args.steps, **patience
    )
    catalog, address = Catalog(), lighthouse.address()
    generators = mesh("generator", args.generators, lambda life: (Generator, args, life, catalog))
    scorers = mesh("scorer", 1, lambda life: (Scorer,))
    feed = this_proc().spawn("feed", Feed, args, generators, scorers)
    learners = mesh(
        "learner", args.learners, lambda life: (Learner, args, life, catalog, feed, address)
    )
    evaluators = mesh("evaluator", 1, lambda life: (Evaluator, args, catalog))

    ends = [learners.call(lambda a: a.train.call_one(), part) for part in range(args.learners)]
    version, wanted = None, 0
    while version != args.steps:
        version, right = evaluators.call(lambda e, v=wanted: e.exact_match.call_one(v)).get()
        print(f"step {version}: exact match {right / HELD_OUT:.3f}", flush=True)
        wanted = min(version + args.eval_every, args.steps)
    for part, end in enumerate(ends):
        print(f"learner {part}: {end.get()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a Hugging Face name or folder; by default, a new Llama")
    parser.add_argument("--kill", action="store_true", help="SIGKILL a generator and a learner")
    defaults = {"prompt": "{}=", "steps": 300, "lr": 2e-3, "entropy": 0.2, "seed": 0}
    defaults |= {"staleness": 1, "microbatches": 2, "eval-every": 20}
    defaults |= {"generators": 2, "learners": 2, "threads": 1}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default, help=f"{default}")
    main(parser.parse_args())
