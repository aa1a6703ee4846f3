"""Runs a command so that whoever started us cannot tell us from it: it gets our signals, and we end as it did."""

import ctypes
import os
import resource
import signal
import subprocess
from collections.abc import Mapping, Sequence

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}


def run_to_the_end(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the exit status, or the negated number of the signal that ended the command.

    The signals stay blocked afterwards, so that a second Ctrl-C does not cost the user the report.
    """
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were left ignored, no child's end would be announced.
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl = ctypes.CDLL(None).prctl

    def prepare_child() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # We cannot catch SIGKILL, so the kernel has to pass it on.
        signal.pthread_sigmask(signal.SIG_SETMASK, inherited_mask)

    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare_child)
    while child.poll() is None:
        # The timeout is for a SIGCHLD that goes to a thread which a debugger or a monitoring agent has started.
        received = signal.sigtimedwait(awaited, 1)
        if received and received.si_signo in _PASSED_ON and not _has_reached_the_child(received):
            child.send_signal(received.si_signo)
    return child.returncode


def _has_reached_the_child(received: signal.struct_siginfo) -> bool:
    """A terminal's keys signal the whole process group, and many programs take a second Ctrl-C as an order to abort."""
    is_from_the_kernel = received.si_code > 0
    return is_from_the_kernel and received.si_signo in (signal.SIGINT, signal.SIGQUIT)


def die_by(number: int) -> None:
    """Ends this process by a signal. A shell stops its script at Ctrl-C only if the program has died of it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core file would replace the command's.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
