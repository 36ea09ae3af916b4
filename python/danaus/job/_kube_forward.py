"""The way into a cluster for a client outside it."""

import re
import shutil
import subprocess
import threading
from collections import deque

from danaus.job._kube_api import KubeConfig
from danaus.job._waiting import JobError, last_lines

# The shell ends kubectl when its input closes, as it does however this process ends.
_TETHERED = 'exec 3<&0; "$@" & child=$!; { read _ <&3; kill $child; } >/dev/null 2>&1 & wait $child'
_open: list[subprocess.Popen[str]] = []


def forward(kubeconfig: KubeConfig, namespace: str, pod: str, port: int) -> str:
    """A local address that leads to the pod's port for as long as this process lives."""
    if not shutil.which("kubectl"):
        raise JobError("kubectl is not on the PATH, and a client outside the cluster needs it")
    with kubeconfig._file() as file:
        kubectl = ["kubectl", f"--kubeconfig={file}", f"--namespace={namespace}", "port-forward"]
        process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHERED, "sh", *kubectl, "--address=127.0.0.1", pod, f":{port}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        assert process.stdout is not None
        said = ""
        for line in process.stdout:
            if opened := re.match(r"Forwarding from (\S+)", line):
                _open.append(process)
                # It prints a line for each connection, and would stop at a full pipe.
                threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()
                return f"tcp://{opened[1]}"
            said += line
    process.communicate()
    raise JobError(f"kubectl cannot forward a port to pod {pod}: {last_lines(said)}")
