"""Sets up the `hotrow` logger. Modules log through `logging.getLogger(__name__)`."""

import atexit
import logging
import socket
import threading

from hotrow.common.progress import console

_MAX_MESSAGE_BYTES = 1 << 16
_logger = logging.getLogger("hotrow")


class _ConsoleHandler(logging.Handler):
    """Prints to standard error through the console that also draws the progress bars."""

    is_forced = False

    def emit(self, record: logging.LogRecord) -> None:
        # A program that has configured logging gets these records through its own handlers.
        if not self.is_forced and logging.getLogger().handlers:
            return
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + self.format(record), soft_wrap=True)


_handler = _ConsoleHandler()


def log_to_console_by_default() -> None:
    """For library use: show what hotrow decided, unless the program handles logging itself."""
    _logger.addHandler(_handler)
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)


def log_to_console(level: int) -> None:
    """For the command line, where a framework may have added handlers to the root logger."""
    _logger.setLevel(level)
    _logger.propagate = False
    _handler.is_forced = True


def receive_native_messages() -> int:
    """Return a socket to which the native library sends its messages, one datagram each.

    A datagram is the level in one byte, followed by the text. The library's threads cannot call
    `logging` themselves: a thread that holds the GIL may be waiting for them to end.
    """
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    logger = logging.getLogger("hotrow.plugin")

    def forward() -> None:
        while message := reader.recv(_MAX_MESSAGE_BYTES):
            logger.log(message[0], "%s", message[1:].decode(errors="replace"))

    def flush() -> None:
        if thread.is_alive():  # A forked child has the socket but not the thread.
            reader.shutdown(socket.SHUT_RD)
            thread.join()

    thread = threading.Thread(target=forward, name="hotrow-native-log", daemon=True)
    thread.start()
    atexit.register(flush)
    return writer.detach()
