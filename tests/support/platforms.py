"""Makes a Linux process look like another system to offload, by taking away what that one lacks.

Neither change can be undone, so each needs a process of its own.
"""

import errno
import fcntl
import mmap
import os
import signal
import sys
import tempfile

_F_NOCACHE = 48
_LINUX_ONLY = {
    os: ("O_DIRECT", "O_TMPFILE", "posix_f", "POSIX_FADV", "sched_getaff", "sched_setaff", "pipe2"),
    mmap: ("MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MAP_POPULATE"),
}
_POSIX_ONLY = {
    os: ("fork", "register_at_fork", "pread", "pwrite", "O_NONBLOCK", "getuid", "sysconf", "uname"),
    mmap: ("MAP_", "MADV_", "PROT_"),
    signal: ("SIGHUP", "SIGKILL", "SIGPIPE", "SIGUSR", "SIGALRM", "pthread_"),
}


def pretend_windows():
    _remove(_LINUX_ONLY)
    _remove(_POSIX_ONLY)
    for name in ("fcntl", "resource", "readline", "offload._native"):
        sys.modules[name] = None
    sys.platform = "win32"


def pretend_macos():
    """On Apple silicon. Gives a list that receives the descriptors which bypass the cache."""
    _remove(_LINUX_ONLY)
    tempfile._O_TMPFILE_WORKS = False
    sys.modules["triton"] = None
    mmap.PAGESIZE = 16384
    mmap.MAP_NORESERVE = 0x4000  # macOS reserves nothing without being asked
    mmap.MADV_DONTNEED = mmap.MADV_NORMAL  # there it frees nothing
    uncached, control = [], fcntl.fcntl

    def control_file(descriptor, command, argument=0):
        if command == _F_NOCACHE:
            return uncached.append(descriptor)
        return control(descriptor, command, argument)

    fcntl.F_NOCACHE, fcntl.fcntl = _F_NOCACHE, control_file
    sys.addaudithook(_hide_linux)
    sys.platform = "darwin"
    return uncached


def _remove(prefixes_of):
    for module, prefixes in prefixes_of.items():
        for name in [name for name in dir(module) if name.startswith(prefixes)]:
            delattr(module, name)


def _hide_linux(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] == "malloc_trim":
        raise AttributeError(arguments[1])
    if event in ("open", "os.listdir", "os.scandir"):
        is_linuxs = str(arguments[0]).startswith(("/proc/", "/sys/"))
        # psutil has other ways on macOS.
        if is_linuxs and not sys._getframe(1).f_globals["__name__"].startswith("psutil"):
            # Not ENOENT, since `stat` cannot be hooked, and pathlib would see the two differ.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), arguments[0])
