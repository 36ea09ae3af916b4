"""TorchTitan's fault-tolerant trainer, unmodified, on replicas that Danaus starts and heals.

    PYTHONPATH=examples danaus launch --replicas 2 --procs 2 --preload torchtitan_setup \\
        examples/torchtitan_train.py --training.steps 100

The arguments are TorchTitan's own. With no --module, it trains the Llama 3 debug model.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch.distributed as dist
import torchtitan_setup  # It must come before TorchTitan.
from torchtitan.config import ConfigManager
from torchtitan.tools.logging import init_logger

import danaus.actor

DEBUG_RECIPE = (
    "--module torchft.llama3 --config llama3_torchft_debugmodel --profiler.no_enable_profiling"
    " --training.seq_len 128 --training.local_batch_size 2"
)


def make_debug_assets(config):
    """The wheel lacks the recipe's tokenizer and data, so it reads Python's manual by letters."""
    folder = Path(config.dump_folder, "assets", os.environ["REPLICA_GROUP_ID"], os.environ["RANK"])
    (folder / "data").mkdir(parents=True, exist_ok=True)
    special = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    letters = [*special.values(), *sorted(set("".join(topics.values())))]
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate(letters)}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    lines = (json.dumps({"text": text}) + "\n" for text in topics.values())
    (folder / "data/train.json").write_text("".join(lines))
    config.hf_assets_path, config.dataloader.dataset_path = str(folder), str(folder / "data")


def heal_learning_rates(trainer):
    """TorchTitan offers a joiner the rates of step 0, so its first step would be like no other."""

    def groups():
        return [group for each in trainer.optimizers.optimizers for group in each.param_groups]

    def load(rates):
        for group, rate in zip(groups(), rates, strict=True):
            group["lr"] = rate

    manager = trainer.ft_manager.manager
    manager.register_state_dict_fn("rates", load, lambda: [group["lr"] for group in groups()])


def build(arguments):
    if any(argument.startswith("--module") for argument in arguments):
        config = ConfigManager().parse_args(arguments)
    else:
        config = ConfigManager().parse_args([*DEBUG_RECIPE.split(), *arguments])
        make_debug_assets(config)
    config.fault_tolerance.enable = True
    config.fault_tolerance.replica_id = int(os.environ["REPLICA_GROUP_ID"])
    config.fault_tolerance.group_size = int(os.environ["NUM_REPLICA_GROUPS"])
    # Without this, TorchTitan registers no state for a restarted replica to take.
    config.checkpoint.enable = True
    if torchtitan_setup.ON_CPU:
        config.fault_tolerance.process_group = "gloo"
        config.training.mixed_precision_param = "float32"
        config.training.disable_cuda_graphs = True
    trainer = config.build()
    heal_learning_rates(trainer)
    for part in trainer.model_parts if torchtitan_setup.ON_CPU else []:
        torchtitan_setup.reduce_by_plain_sums(part)
    return trainer


def digest(trainer):
    """Of this rank's shards: the weights, or under DiLoCo the global copy of every fragment."""
    agreed = trainer.ft_manager.manager.global_weights
    sha256 = hashlib.sha256()
    for part in trainer.model_parts:
        for parameter in part.parameters():
            shard = agreed[parameter] if agreed else parameter.detach().to_local()
            sha256.update(shard.float().cpu().numpy().tobytes())
    return sha256.hexdigest()


def main(arguments, prepare=lambda trainer: None):
    danaus.actor.config.prefix_python_logs_with_actor = False
    init_logger()
    trainer = build(arguments)
    prepare(trainer)
    trainer.train()
    print(f"rank {dist.get_rank()} ended at step {trainer.step} with weights {digest(trainer)}")
    # The first rank to leave takes its whole replica out of the run.
    dist.barrier()
    trainer.ft_manager.manager.shutdown()
    trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
