"""A program in a pseudo-terminal, whose screen an emulator keeps."""

import os
import select
import subprocess
import sys
import termios
import time

import pyte

ENTER, UP, TAB, CTRL_C, CTRL_D, CTRL_J, CTRL_R = "\r", "\x1b[A", "\t", "\x03", "\x04", "\n", "\x12"
ALT_ENTER = "\x1b\r"
_BRACKETED_PASTE = 2004 << 5  # as pyte numbers private modes
# This gives the program the terminal as its own, so that Ctrl-C becomes a signal.
_TAKE_TERMINAL = (
    "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "signal.signal(signal.SIGINT, signal.SIG_DFL); os.execvp(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, *command, rows=200, columns=160, cwd=None, **variables):
        self._master, self._slave = os.openpty()
        termios.tcsetwinsize(self._slave, (rows, columns))
        self.first_modes = self.modes
        self.screen = pyte.Screen(columns, rows)
        self.screen.write_process_input = self.type  # It answers where the cursor is.
        self._stream, self.received = pyte.ByteStream(self.screen), b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", _TAKE_TERMINAL, *map(str, command)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
            cwd=cwd,
            env=os.environ | {"TERM": "xterm", "CUDA_VISIBLE_DEVICES": ""} | variables,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def modes(self):
        return termios.tcgetattr(self._slave)

    @property
    def marks_pastes(self):
        return _BRACKETED_PASTE in self.screen.mode

    @property
    def text(self):
        return "\n".join(map(self._line, range(self.screen.lines))).rstrip()

    @property
    def line(self):
        """The line that has the cursor."""
        return self._line(self.screen.cursor.y)

    def _line(self, number):
        cells = self.screen.buffer[number]
        return "".join(cells[x].data for x in range(max(cells, default=-1) + 1)).rstrip()

    def type(self, keys):
        data = keys.encode()
        while data:
            data = data[os.write(self._master, data) :]

    def paste(self, text):
        """Pastes as a terminal does: with carriage returns, and in brackets if it was asked to."""
        text = text.replace("\n", "\r")
        self.type(f"\x1b[200~{text}\x1b[201~" if self.marks_pastes else text)

    def wait(self, condition, seconds=120):
        """Reads the program's output until the screen has a text, or a function returns true."""
        is_met = condition if callable(condition) else lambda: condition in self.text
        deadline = time.monotonic() + seconds
        while not is_met():
            has_ended = self.process.poll() is not None
            is_alive = self._read(0.05) or not has_ended
            assert is_met() or (is_alive and time.monotonic() < deadline), self.text

    def finish(self):
        """Returns the program's exit status."""
        self.wait(lambda: self.process.poll() is not None)
        while self._read(0):
            continue
        return self.process.returncode

    def _read(self, seconds):
        if not select.select([self._master], [], [], seconds)[0]:
            return False
        data = os.read(self._master, 65536)
        self.received += data
        self._stream.feed(data)
        return True
