"""Runs a rendered pod as a kubelet would: in namespaces, with its user, mounts and signals.

The containers share the host's files, read-only, in place of an image's.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from support.daemon import eventually, run

_NAMESPACES = "--mount", "--pid", "--net", "--ipc"
# So that the mount points can be made without a trace on the host.
_PRIVATE_DIRECTORIES = "mount -t tmpfs tmpfs /run", "mount -t tmpfs tmpfs /mnt"


class Node(contextlib.ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root = root
        root.chmod(0o755)
        shm = self.path("/dev/shm")
        shm.mkdir(parents=True)
        run(["mount", "-t", "tmpfs", "tmpfs", shm], check=True)
        self.callback(run, ["umount", "--lazy", shm])
        self.secrets = {}

    def path(self, on_node):
        return self.root / on_node.lstrip("/")

    def apply(self, config_map):
        folder = self.path(f"/config/{config_map['metadata']['name']}")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in config_map["data"].items():
            (folder / "draft").write_text(text)
            (folder / "draft").rename(folder / name)

    def start(self, pod):
        """Returns its containers, by name."""
        for each in pod.get("initContainers", ()):
            container = Container(self, pod, each)
            assert container.process.wait(60) == 0, container.log()
        return {each["name"]: Container(self, pod, each) for each in pod["containers"]}

    def source(self, volume):
        if "configMap" in volume:
            return self.path(f"/config/{volume['configMap']['name']}")
        path = self.path(volume["hostPath"]["path"])
        if volume["hostPath"]["type"] == "DirectoryOrCreate":
            path.mkdir(parents=True, exist_ok=True)
        return path


class Container:
    def __init__(self, node, pod, spec):
        self.spec = spec
        self._user = _as_user(pod["securityContext"] | spec.get("securityContext", {}))
        self._env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}:/usr/sbin:/sbin"}
        for source in spec.get("envFrom", ()):
            self._env |= node.secrets[source["secretRef"]["name"]]
        self._env |= {each["name"]: each["value"] for each in spec.get("env", ())}
        self._log = node.root / f"{spec['name']}.log"
        script = f'{"; ".join(_set_up(node, pod, spec))}; exec "$@"'
        unshare = "unshare", *_NAMESPACES, "--kill-child", "--mount-proc"
        command = [*unshare, "sh", "-ec", script, "sh", *self._user, *spec["command"]]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        node.callback(self.kill)

    def log(self):
        return self._log.read_text()

    def first_process(self):
        assert self.process.poll() is None, self.log()
        return eventually(psutil.Process(self.process.pid).children)[0]

    def execute(self, command):
        enter = "nsenter", f"--target={self.first_process().pid}", *_NAMESPACES
        return run([*enter, *self._user, *command], env=self._env)

    def passes(self, probe):
        return self.execute(self.spec[probe]["exec"]["command"]).returncode == 0

    def stop(self):
        first = self.first_process()
        if hook := self.spec.get("lifecycle", {}).get("preStop"):
            self.execute(hook["exec"]["command"])
        with contextlib.suppress(psutil.NoSuchProcess):
            first.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log()

    def kill(self):
        if self.process.poll() is None:
            self.first_process().kill()
        self.process.wait()


def _set_up(node, pod, spec):
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    yield "ip link set lo up"
    yield from _PRIVATE_DIRECTORIES
    yield "mkdir /run/etc; cp -a /etc/. /run/etc; mount --bind /run/etc /etc"
    yield "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    for mount in spec["volumeMounts"]:
        source, target = node.source(volumes[mount["name"]]), mount["mountPath"]
        options = "bind,ro" if mount.get("readOnly") else "bind"
        yield shlex.join(["mkdir", "-p", target])
        yield shlex.join(["mount", "-o", options, str(source), target])
    if spec.get("securityContext", {}).get("readOnlyRootFilesystem"):
        yield "mount -o remount,bind,ro /; mount -o remount,bind,ro /run"


def _as_user(context):
    # One capability more lets it run a Python that lives in root's home.
    added = [*context.get("capabilities", {}).get("add", ()), "DAC_READ_SEARCH"]
    kept = ",".join(["-all", *(f"+{name.lower()}" for name in added)])
    groups = ",".join(map(str, context.get("supplementalGroups", ())))
    return [
        *("setpriv", f"--reuid={context['runAsUser']}", f"--regid={context['runAsGroup']}"),
        f"--groups={groups}" if groups else "--clear-groups",
        *(f"--bounding-set={kept}", f"--inh-caps={kept}", f"--ambient-caps={kept}"),
        "--no-new-privs",
    ]
