"""mediamtx sends its first RTCP sender report after 10 s, by a clock that is right. This stands in for others."""

import contextlib
import socket
import socketserver
import struct
import threading
import time

_NTP_TO_UNIX_S = 2_208_988_800


class ReportingRelay(socketserver.ThreadingTCPServer):
    """Passes RTSP on to a server on loopback, and sends a report before each packet, by a clock that is behind."""

    def __init__(self, port, behind_s):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.upstream, self.behind_s = self.server_address[1], port, behind_s
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream), 30) as upstream:
            requests = threading.Thread(target=self.pass_requests, args=(upstream,))
            requests.start()
            with contextlib.suppress(OSError, struct.error), upstream.makefile("rb") as answers:
                self.pass_answers(answers)
            with contextlib.suppress(OSError):
                self.request.shutdown(socket.SHUT_RDWR)
            requests.join()

    def pass_requests(self, upstream):
        with contextlib.suppress(OSError):
            while data := self.request.recv(4096):
                upstream.sendall(data)
        with contextlib.suppress(OSError):
            upstream.shutdown(socket.SHUT_RDWR)

    def pass_answers(self, answers):
        start = None
        while first := answers.read(1):
            if first != b"$":  # text, in which no "$" occurs
                self.request.sendall(first)
                continue
            channel, size = struct.unpack(">BH", head := answers.read(3))
            packet = answers.read(size)
            if channel == 0:
                stamp, source = struct.unpack_from(">II", packet, 4)
                start = start or (time.time(), stamp)
                clock_s = start[0] + (stamp - start[1]) % 2**32 / 90_000 - self.server.behind_s + _NTP_TO_UNIX_S
                report = struct.pack(">BBHIQIII", 0x80, 200, 6, source, int(clock_s * 2**32), stamp, 0, 0)
                self.request.sendall(b"$\x01" + struct.pack(">H", len(report)) + report + b"$" + head + packet)
