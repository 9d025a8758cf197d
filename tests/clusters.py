"""A real sshd and a real Slurm on this machine's loopback, for as long as a test needs them."""

import getpass
import os
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

from benchlock.engines.service import free_port
from support import lacking, new_key, wait_until

SEARCH = f"{os.environ['PATH']}:/usr/sbin"


@contextmanager
def daemon(folder, name, *words, env=None):
    if not (program := shutil.which(name, path=SEARCH)):
        lacking(f"there is no {name}")
    with (
        (folder / f"{name}.out").open("w") as log,
        subprocess.Popen([program, *map(str, words)], stdout=log, stderr=log, env=env) as process,
    ):
        try:
            yield
        finally:
            process.terminate()


def answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


class Cable:
    """Carries connections to a port, until it is cut."""

    def __init__(self, port):
        self._to, self._ends, self.is_cut = port, [], False
        self.server = socket.create_server(("127.0.0.1", 0))
        self.port = self.server.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(OSError):
            while near := self.server.accept()[0]:
                if self.is_cut:
                    near.close()
                    continue
                pair = near, socket.create_connection(("127.0.0.1", self._to))
                self._ends += pair
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        self.is_cut = True
        for end in self._ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextmanager
def ssh_hosts(folder):
    """The hosts a, b (behind the cable) and stranger (with an unknown key). Gives a PATH too."""
    port, host_key, key = free_port(), new_key(folder / "host"), new_key(folder / "user")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # noqa: PTH103
    (folder / "sshd").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {host_key}\nAuthorizedKeysFile {key}.pub\n"
        "StrictModes no\nPidFile none\nPasswordAuthentication no\n"
    )
    cable = Cable(port)
    (folder / "known").write_text(f"known {host_key.with_suffix('.pub').read_text()}")
    (folder / "config").write_text(
        f"Host b\n Port {cable.port}\nHost a b\n HostKeyAlias known\n"
        f"Host *\n HostName 127.0.0.1\n Port {port}\n IdentityFile {key}\n IdentitiesOnly yes\n"
        f" UserKnownHostsFile {folder}/known\n"
    )
    # ssh finds its settings by the passwd file, and not by $HOME.
    (folder / "bin").mkdir()
    (folder / "bin/ssh").write_text(
        f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n'
    )
    (folder / "bin/ssh").chmod(0o755)
    with cable.server, daemon(folder, "sshd", "-D", "-e", "-f", folder / "sshd"):
        wait_until(lambda: answers(port))
        yield cable, f"{folder}/bin:{os.environ['PATH']}"


@contextmanager
def slurm(folder):
    """One node with two GPUs in name, where `urgent` pre-empts `main`. Gives SLURM_CONF."""
    if os.geteuid():
        lacking("slurmd needs root")
    node, file = socket.gethostname().partition(".")[0], folder / "slurm.conf"
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    (folder / "gres.conf").write_text(
        "Name=gpu Type=p40 File=/dev/null\nName=gpu Type=3090ti File=/dev/zero\n"
    )
    settings = f"""ClusterName=test SlurmctldHost={node}(127.0.0.1) SlurmUser={getpass.getuser()}
        SlurmctldPort={free_port()} SlurmdPort={free_port()} AuthInfo=socket={folder}/munge
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny MailProg=/bin/true
        StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/ctld.pid SlurmdPidFile={folder}/d.pid
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides
        PreemptType=preempt/partition_prio PreemptMode=CANCEL GresTypes=gpu ReturnToService=2
        SchedulerParameters=batch_sched_delay=0,sched_interval=1""".split()
    settings += [
        f"NodeName={node} NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:p40:1,gpu:3090ti:1",
        f"PartitionName=main Nodes={node} Default=YES PriorityTier=1",
        f"PartitionName=urgent Nodes={node} PriorityTier=2",
    ]
    file.write_text("\n".join(settings) + "\n")
    env = os.environ | {"SLURM_CONF": str(file)}
    own = {"socket": "munge", "key-file": "key", "pid-file": "m.pid", "seed-file": "seed"}

    def is_idle():
        return (
            "idle"
            in subprocess.run(
                ["sinfo"], env=env, capture_output=True, text=True, check=False
            ).stdout.split()
        )

    with ExitStack() as stack:
        munge = (f"--{option}={folder / name}" for option, name in own.items())
        stack.enter_context(daemon(folder, "munged", "--foreground", "--force", *munge))
        wait_until((folder / "munge").exists)
        for name in ("slurmctld", "slurmd"):
            stack.enter_context(daemon(folder, name, "-D", env=env))
        wait_until(is_idle)
        yield str(file)
