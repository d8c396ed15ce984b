"""An Ethernet switch that delays and drops frames, which works on kernels without `tc netem` too.

It runs as a program in a network namespace of its own, and joins the interfaces there. It reads one command from each
line of stdin, answers it with an empty line, and ends with stdin:

    plug INTERFACE    Forward this interface's frames.
    cut INTERFACE     Drop them in both directions, and tell nobody.
    mend INTERFACE    Forward them again.
    delay SECONDS     Hold each frame for this long.
"""

import collections
import contextlib
import errno
import select
import socket
import sys
import time

_ALL_PROTOCOLS = 3
_SOL_PACKET = 263
# With this option a frame has a header of 10 bytes, which says that its checksum is still to be computed.
_PACKET_VNET_HDR = 15
_DESTINATION = slice(10, 16)
_SOURCE = slice(16, 22)
_LARGEST_FRAME = 1 << 17  # A veth passes TCP's segments on before they are split.


class Switch:
    """A Switch sends each frame to the interface at which its destination was last seen, or else to all others."""

    def __init__(self):
        self._ports = {}  # by interface
        self._cut = set()
        self._port_of = {}  # by Ethernet address
        self._held = collections.deque()  # Each frame comes with the time at which it is due, and its port.
        self._delay = 0.0

    def plug(self, interface):
        port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        port.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        port.bind((interface, _ALL_PROTOCOLS))
        self._ports[interface] = port

    def cut(self, interface):
        self._cut.add(self._ports[interface])

    def mend(self, interface):
        self._cut.discard(self._ports[interface])

    def delay(self, seconds):
        self._delay = float(seconds)

    def run(self):
        while True:
            timeout = max(0, self._held[0][0] - time.monotonic()) if self._held else None
            for source in select.select([sys.stdin, *self._ports.values()], [], [], timeout)[0]:
                if source is not sys.stdin:
                    self._receive(source)
                    continue
                line = sys.stdin.readline()
                if not line:
                    return
                command, argument = line.split()
                getattr(self, command)(argument)
                print(flush=True)
            self._send_due_frames()

    def _receive(self, source):
        try:
            frame = source.recv(_LARGEST_FRAME)
        except OSError as error:
            if error.errno != errno.ENETDOWN:
                raise
            self._cut.add(source)  # Its host has ended.
        if source in self._cut:
            return
        self._port_of[frame[_SOURCE]] = source
        known = self._port_of.get(frame[_DESTINATION])
        for port in [known] if known else self._ports.values():
            if port is not source:
                self._held.append((time.monotonic() + self._delay, port, frame))

    def _send_due_frames(self):
        while self._held and self._held[0][0] <= time.monotonic():
            _, port, frame = self._held.popleft()
            if port not in self._cut:
                with contextlib.suppress(BlockingIOError):  # A real switch also drops what it has no room for.
                    port.send(frame, socket.MSG_DONTWAIT)


if __name__ == "__main__":
    Switch().run()
