"""Writes keys straight to several servers. Arguments: CLIENT COUNT ADDRESS..."""

import sys

import pylibmc
from django.conf import settings
from django.core.cache import caches

client, count, *addresses = sys.argv[1:]
keys = [f":1:old:{number}" for number in range(1, int(count) + 1)]

if client == "ketama_weighted":
    cache = pylibmc.Client(addresses, behaviors={client: True})
    assert cache.set_multi({key: key[::-1].encode() for key in keys}) == []
else:
    backend = f"django.core.cache.backends.memcached.{client}"
    settings.configure(CACHES={"default": {"BACKEND": backend, "LOCATION": addresses}})
    # Django puts the prefix and version back.
    items = {key.removeprefix(":1:"): key[::-1].encode() for key in keys}
    assert caches["default"].set_many(items) == []
print("done")
