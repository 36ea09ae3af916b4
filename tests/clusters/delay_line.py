"""Usage: delay_line.py TAP SECONDS. Makes a tap device that gives each frame back that much later.

It stands in for netem, which some kernels lack.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF = 0x400454CA
_IFF_TAP_NO_PI = 0x1002

tap = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", sys.argv[1].encode(), _IFF_TAP_NO_PI))
print(flush=True)
delay = float(sys.argv[2])
frames: deque[tuple[float, bytes]] = deque()
while True:
    patience = max(frames[0][0] - time.monotonic(), 0) if frames else None
    if select.select([tap], [], [], patience)[0]:
        frames.append((time.monotonic() + delay, os.read(tap, 1 << 16)))
    while frames and frames[0][0] <= time.monotonic():
        os.write(tap, frames.popleft()[1])
