"""One side of publish.py: a learner hands new weights to its generators, again and again.

Usage: publish_sides.py danaus|ray GENERATORS SHAPES. Runs in Ray's environment too.
"""

import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import torch

WARM_UPS, ROUNDS = 3, 5

side, count, shapes = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])


def new_model() -> torch.nn.Module:
    return torch.nn.ParameterList(torch.zeros(shape) for shape in shapes)


def corner(model: torch.nn.Module) -> float:
    return list(model.parameters())[-1].flatten()[-1].item()


def median_seconds(model: torch.nn.Module, deliver: Callable[[int], list[float]]) -> float:
    """From the learner's new weights until every generator's model holds them."""
    samples = []
    for version in range(1, WARM_UPS + ROUNDS + 1):
        for tensor in model.state_dict().values():
            tensor.fill_(version)
        start = time.perf_counter()
        seen = deliver(version)
        samples.append(time.perf_counter() - start)
        assert seen == [version] * count
    return statistics.median(samples[WARM_UPS:])


def on_danaus(model: torch.nn.Module) -> dict[str, float]:
    from danaus.actor import Actor, endpoint, this_host
    from danaus.weights import Catalog, Publisher, Subscriber

    class Generator(Actor):
        def __init__(self, catalog: Catalog) -> None:
            self.model = new_model()
            self.weights = Subscriber(catalog, self.model)

        @endpoint
        def load(self, version: int) -> float:
            self.weights.load(version)
            return corner(self.model)

    catalog = Catalog()
    procs = this_host().spawn_procs({"generators": count}, preload=["danaus.weights"])
    generators, publisher = procs.spawn("generators", Generator, catalog), Publisher(catalog, model)

    def deliver(version: int) -> list[float]:
        publisher.publish(version)
        return list(generators.load.call(version).get().values())

    return {"danaus": median_seconds(model, deliver)}


def on_ray(model: torch.nn.Module) -> dict[str, float]:
    import ray

    @ray.remote(num_cpus=0)
    class Generator:
        def __init__(self) -> None:
            warnings.simplefilter("ignore")  # Ray's arrays are read-only.
            self.model = new_model()

        def load(self, state: dict[str, object]) -> float:
            self.model.load_state_dict({name: torch.as_tensor(x) for name, x in state.items()})
            return corner(self.model)

    def send(state: dict[str, object]) -> list[float]:
        stored = ray.put(state)
        return ray.get([generator.load.remote(stored) for generator in generators])

    def as_arrays() -> dict[str, object]:
        return {name: tensor.numpy() for name, tensor in model.state_dict().items()}

    ray.init(include_dashboard=False, object_store_memory=1 << 30, _node_ip_address="127.0.0.1")
    generators = [Generator.remote() for _ in range(count)]
    results = {
        "ray": median_seconds(model, lambda _: send(model.state_dict())),
        "arrays": median_seconds(model, lambda _: send(as_arrays())),
    }
    ray.shutdown()
    return results


print("RESULTS", json.dumps({"danaus": on_danaus, "ray": on_ray}[side](new_model())), flush=True)
