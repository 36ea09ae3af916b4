"""The real libibverbs on Soft-RoCE, in Debian's kernel under QEMU, with no network card.

The guest sees this machine's files read-only, at the same paths, and has one RDMA port, `rxe0`.
"""

import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_CACHE = ROOT / "build" / "soft-roce"
_PACKAGES = "qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers perftest"

# The kernel is unpacked, not installed, and only its few modules that the guest loads are kept.
_FETCH = r"""
apt-cache show linux-image-amd64 >/dev/null 2>&1 || apt-get update -qq
package() { apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }'; }
apt-get download $(package) || { apt-get update -qq && apt-get download $(package); }
dpkg -x linux-image-*.deb kernel
[ -e kernel/lib ] || ln -s usr/lib kernel/lib
version=$(ls kernel/lib/modules)
depmod -b kernel "$version"
mkdir -p initrd/bin initrd/modules initrd/host
cp /bin/busybox initrd/bin/
for module in virtio_pci 9pnet_virtio 9p crc32_generic dummy ib_uverbs rdma_rxe; do
    modprobe -d kernel -S "$version" --show-depends $module
done | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r file; do
    cp "$file" initrd/modules/
    basename "$file"
done >initrd/order
cp kernel/boot/vmlinuz-* vmlinuz
rm -r kernel linux-image-*.deb
"""

_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /order); do insmod /modules/$module; done
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose root /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mount -t tmpfs run /host/run
mkdir /host/run/io /host/run/tmp
mount -t 9p -o $options io /host/run/io
chroot /host /bin/bash /run/io/script
poweroff -f
"""

_PROLOGUE = """
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run/tmp HOME=/run/tmp PYTHONDONTWRITEBYTECODE=1
cd /run/io
ulimit -l unlimited
ip link set lo up
ip link add wire type dummy
ip address add 10.78.0.1/24 dev wire
ip link set wire up
rdma link add rxe0 type rxe netdev wire && touch booted
"""


class Unavailable(RuntimeError):
    """This machine cannot host the guest."""


class Outcome(NamedTuple):
    status: int
    output: str


def _shell(script: str, folder: Path) -> None:
    command = ["bash", "-euo", "pipefail", "-c", f"PATH=$PATH:/usr/sbin:/sbin\n{script}"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"Soft-RoCE cannot be set up: {done.stderr.strip()[-500:]}")


def _install() -> None:
    if platform.machine() != "x86_64" or not shutil.which("apt-get"):
        raise Unavailable("the Soft-RoCE guest needs Debian on x86-64")
    _shell(f"scripts/need {_PACKAGES}", ROOT)
    if not (_CACHE / "vmlinuz").exists():
        shutil.rmtree(_CACHE, ignore_errors=True)
        _CACHE.mkdir(parents=True)
        _shell(_FETCH, _CACHE)


def run(commands: Mapping[str, str], timeout: float = 1200) -> dict[str, Outcome]:
    """Boots the guest once, and runs the shell commands in turn."""
    _install()
    with tempfile.TemporaryDirectory(prefix="danaus-guest-") as name:
        folder = Path(name)
        shutil.copytree(_CACHE / "initrd", folder / "initrd")
        (folder / "initrd" / "init").write_text(_INIT)
        _shell("cd initrd; chmod +x init; find . | cpio -o -H newc --quiet >../initrd.cpio", folder)
        steps = [
            f"bash -c {shlex.quote(command)} >{key}.out 2>&1; echo $? >{key}.status\n"
            for key, command in commands.items()
        ]
        (folder / "script").write_text(_PROLOGUE + "".join(steps))
        console = _boot(folder, timeout)
        if not (folder / "booted").exists():
            raise Unavailable(f"the Soft-RoCE guest did not come up: {console[-500:]}")
        return {key: _outcome(folder, key, console) for key in commands}


def _boot(folder: Path, timeout: float) -> str:
    shared = "security_model=none,multidevs=remap"
    command = [
        *shlex.split("qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 1024 -nodefaults -nic none"),
        *shlex.split("-display none -serial file:console -no-reboot -initrd initrd.cpio"),
        *("-kernel", str(_CACHE / "vmlinuz")),
        # On a loaded machine, the timer check would take the emulator's delays for a fault.
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check"),
        *("-virtfs", f"local,path=/,mount_tag=root,readonly=on,{shared}"),
        *("-virtfs", f"local,path=.,mount_tag=io,{shared}"),
    ]
    try:
        said = subprocess.run(command, cwd=folder, capture_output=True, timeout=timeout).stderr
    except subprocess.TimeoutExpired:
        said = f"the guest was stopped after {timeout} s".encode()
    console = folder / "console"
    return ((console.read_bytes() if console.exists() else b"") + said).decode(errors="replace")


def _outcome(folder: Path, key: str, console: str) -> Outcome:
    status, output = folder / f"{key}.status", folder / f"{key}.out"
    text = output.read_text(errors="replace") if output.exists() else ""
    return (
        Outcome(int(status.read_text()), text) if status.exists() else Outcome(-1, text + console)
    )
