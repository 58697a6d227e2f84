"""The seccomp filter: it forbids what namespaces and resource limits leave open."""

import errno
import socket
import struct

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # their AUDIT_ARCH; each call has a number on each

_FORBIDDEN = {
    # These hold memory that no limit counts, or leave something for the next program.
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    # The user's keyring is inherited.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These could slow the supervisor, and so every later program.
    "setpriority": (141, 140),
    "sched_setaffinity": (203, 122),
    "sched_setscheduler": (144, 119),
    "sched_setparam": (142, 118),
    "sched_setattr": (314, 274),
    "ioprio_set": (251, 30),
    # No program needs these parts of the kernel.
    "unshare": (272, 97),
    "setns": (308, 268),
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "ptrace": (101, 117),
}
_SOCKET, _CLONE, _CLONE3, _PRLIMIT = (41, 198), (56, 220), (435, 435), (302, 261)
_CLONE_NEWUSER, _X32_CALLS = 0x10000000, 0x40000000

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06  # classic BPF
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in `seccomp_data`
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE, _UNKNOWN = ((_RETURN, 0, 0, 0x50000 | code) for code in (errno.EPERM, errno.ENOSYS))


def seccomp_filter(machine: str) -> bytes:
    """An instruction is its operation, how many to skip if true, how many if false, and a value."""
    column = list(MACHINES).index(machine)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, MACHINES[machine]), _UNKNOWN]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _X32_CALLS), _UNKNOWN]
    program += [(_IF_EQUAL, 0, 1, _CLONE3[column]), _UNKNOWN]  # a filter cannot read its flags; libc then uses clone
    for numbers in _FORBIDDEN.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), _REFUSE]
    for numbers, is_allowed in (
        (_SOCKET, (_IF_EQUAL, 0, 1, socket.AF_UNIX)),
        (_PRLIMIT, (_IF_EQUAL, 0, 1, 0)),  # a process's own limits
        (_CLONE, (_IF_ANY_BIT, 1, 0, _CLONE_NEWUSER)),
    ):
        program += [(_IF_EQUAL, 0, 4, numbers[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT), is_allowed, _ALLOW, _REFUSE]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, _ALLOW])
