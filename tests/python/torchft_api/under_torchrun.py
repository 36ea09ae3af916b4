"""Runs a script as two replicas under torchrun, on whatever `import torchft` gives.

Usage: under_torchrun.py SCRIPT. It prints each replica's losses, as JSON.
"""

import json
import os
import subprocess
import sys

from torchft.coordination import LighthouseServer

REPLICAS = 2
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def main(script):
    lighthouse = LighthouseServer("127.0.0.1:0", REPLICAS, heartbeat_timeout_ms=600_000)
    environment = os.environ | {
        "TORCHFT_LIGHTHOUSE": lighthouse.address(),
        "TORCHFT_QUORUM_TIMEOUT_SEC": "240",
        "NUM_REPLICA_GROUPS": str(REPLICAS),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    replicas = [
        subprocess.Popen(
            [*TORCHRUN, script],
            env=environment | {"REPLICA_GROUP_ID": str(index)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(REPLICAS)
    ]
    outputs = [replica.communicate()[0].splitlines() for replica in replicas]
    lighthouse.shutdown()
    assert [replica.returncode for replica in replicas] == [0] * REPLICAS
    steps = [[line.split() for line in lines if line.startswith("step ")] for lines in outputs]
    print(json.dumps([[float(words[-1]) for words in lines] for lines in steps]))


if __name__ == "__main__":
    main(sys.argv[1])
