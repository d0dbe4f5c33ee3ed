"""All ranks of a group in one process."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import aiops


class DictStore(dict):
    def set(self, key, value):
        self[key] = value.encode()

    def check(self, keys):
        return all(key in self for key in keys)

    def delete_key(self, key):
        del self[key]


@contextlib.contextmanager
def members(servers, size, store=None, **options):
    store = DictStore() if store is None else store

    def join(rank):
        return aiops.connect_group(store, rank, size, servers=servers, timeout=30, **options)

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(size) as threads:
            groups = list(threads.map(join, range(size)))
        for group in groups:
            stack.callback(group.abort)
        yield groups
