"""A disk that knows which bytes and names are durable. It stands in for `os` inside the archive's `disk` module.

The files are real, so readers need no fake. A sync only takes note of what a file or folder holds, and a power cut
rebuilds the tree from those notes and from a random part of the rest.
"""

import os
import shutil
import stat
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_root():
    """A place for a fake disk: in memory if possible, since some file systems flush a file when it is renamed."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder, "disk")


class Node:
    """A file or folder. Its handle keeps it readable, and its inode number taken, after it loses its name."""

    def __init__(self, handle):
        self.handle = handle
        self.is_folder = stat.S_ISDIR(os.fstat(handle).st_mode)
        self.durable = {} if self.is_folder else b""


class FakeDisk:
    def __init__(self, root, before):
        """`before(call)` may raise. For a write it is also given a function that writes the first half."""
        self.root, self._before = root, before
        self._nodes, self._open = {}, set()
        self.is_frozen = False  # The process is dead, and its syncs count for nothing.
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()

    def __getattr__(self, name):
        return getattr(os, name)

    def open(self, path, flags, *mode):
        if flags & os.O_CREAT:
            self._before("create")
        self._open.add(file := os.open(path, flags, *mode))
        return file

    def close(self, file):
        self._open.discard(file)
        os.close(file)

    def write(self, file, data):
        self._before("write", lambda: os.write(file, bytes(data)[: len(data) // 2]))
        return os.write(file, data)

    def ftruncate(self, file, length):
        self._before("cut")
        os.ftruncate(file, length)

    def link(self, source, target):
        self._before("link")
        os.link(source, target)

    def replace(self, source, target):
        self._before("rename")
        os.replace(source, target)

    def fsync(self, file):
        self._before("sync")
        if self.is_frozen:
            return
        inode = os.fstat(file).st_ino
        if inode not in self._nodes:
            self._scan(self._node(self.root))
        if node := self._nodes.get(inode):
            node.durable = self._content(node)

    def _node(self, path, folder=None):
        inode = os.stat(path, dir_fd=folder).st_ino
        if inode not in self._nodes:
            self._nodes[inode] = Node(os.open(path, os.O_RDONLY, dir_fd=folder))
        return self._nodes[inode]

    def _scan(self, folder):
        for node in self._content(folder).values():
            if node.is_folder:
                self._scan(node)

    def _content(self, node):
        if node.is_folder:
            return {name: self._node(name, node.handle) for name in os.listdir(node.handle)}
        return os.pread(node.handle, os.fstat(node.handle).st_size, 0)

    def image(self, rng=None, victims=""):
        """The content of each node, root first: as it is now or, given `rng`, as a power cut might leave it.

        With `victims`, the cut harms the files whose names begin so, and no others.
        """
        image, pending = {}, [("", self._node(self.root))]
        # Each kind of file has its own odds of staying whole. With even odds, hardly any cut would keep a whole commit.
        odds = defaultdict(lambda: rng.choice([0, 0.5, 0.9, 1, 1]))
        while pending:
            name, node = pending.pop()
            if node not in image:
                image[node] = self._content(node)
                if rng and name.startswith(victims):
                    survivor = _surviving_names if node.is_folder else _surviving_bytes
                    kind = "journal" if name.endswith(".arrows") else name
                    image[node] = survivor(node.durable, image[node], rng, 0 if victims else odds[kind])
                pending += image[node].items() if node.is_folder else ()
        return image

    def restart(self, image, is_durable):
        """Put an image in place of the tree. After a mere kill, what was not durable is still not."""
        self.is_frozen = False
        self._close_files()
        shutil.rmtree(self.root)
        self._place(next(iter(image)), self.root, image, {})
        for node, content in image.items() if is_durable else ():
            node.durable = content

    def _place(self, node, path, image, placed):
        if node.is_folder:
            path.mkdir()
            for name, child in image[node].items():
                self._place(child, path / name, image, placed)
        elif node in placed:
            os.link(placed[node], path)
            return
        else:
            path.write_bytes(image[node])
        placed[node] = path
        del self._nodes[os.fstat(node.handle).st_ino]
        os.close(node.handle)
        node.handle = os.open(path, os.O_RDONLY)
        self._nodes[os.fstat(node.handle).st_ino] = node

    def _close_files(self):
        while self._open:
            os.close(self._open.pop())

    def discard(self):
        self._close_files()
        for node in self._nodes.values():
            os.close(node.handle)


def _surviving_names(durable, now, rng, odds):
    names = {name: (now if rng.random() < odds else durable).get(name) for name in sorted(durable | now)}
    moved = set(names.values()) & {node for name, node in now.items() if names[name] is node and node.is_folder}
    # A folder has one name: a rename that survives takes the old one away.
    return {name: node for name, node in names.items() if node and (node not in moved or now.get(name) is node)}


def _surviving_bytes(durable, now, rng, odds):
    is_kept, fate, cuts = rng.random() < odds, rng.choice(["lost", "torn", "zeroed", "holed"]), rng.random()
    if is_kept:
        return now
    if fate == "lost" or not now.startswith(durable):
        return durable
    start = len(durable) + int(cuts * (len(now) - len(durable)))
    stop = len(now) if fate == "zeroed" else (start + len(now)) // 2
    return now[:start] if fate == "torn" else now[:start] + bytes(stop - start) + now[stop:]
