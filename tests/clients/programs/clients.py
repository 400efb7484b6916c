"""Exercises one Python client. Arguments: CLIENT PORT [USER PASSWORD]"""

import os
import sys
from contextlib import suppress

import bmemcached
import meta_memcache as meta
import pylibmc
from pymemcache.client.base import Client as Pymemcache

PORT = int(sys.argv[2])
ADDRESS = f"127.0.0.1:{PORT}"
LOGIN = dict(zip(["username", "password"], sys.argv[3:]))
PATIENCE = 30
BLOBS = [b"text", b"\r\nEND\r\n", os.urandom(300_000)]
ITEMS = {f"many:{number}": b"value %d" % number for number in range(300)}


def same(expected, actual):
    assert expected == actual, f"expected {expected!r:.200}, got {actual!r:.200}"


def basics(cache, values):
    """What the clients with python-memcached's interface have in common."""
    for value in values:
        assert cache.set("value", value)
        same(value, cache.get("value"))
    same(None, cache.get("absent"))
    with suppress(pylibmc.NotFound):
        assert not cache.replace("word", b"x")
    assert cache.add("word", b"a")
    assert not cache.add("word", b"x")
    assert cache.replace("word", b"b")
    value, token = cache.gets("word")
    same(b"b", value)
    assert cache.cas("word", b"first", token)
    assert not cache.cas("word", b"second", token)
    same(b"first", cache.get("word"))
    assert cache.delete("word")
    same(None, cache.get("word"))
    assert cache.set("count", 10)
    same([15, 12, 0], [cache.incr("count", 5), cache.decr("count", 3), cache.decr("count", 99)])
    same([], cache.set_multi(ITEMS))
    same(ITEMS, cache.get_multi(["absent", *ITEMS, "also-absent"]))
    cache.flush_all()
    same({}, cache.get_multi(list(ITEMS)))


def edits(cache):
    assert not cache.append("word", b"x")
    assert not cache.touch("word", 100)
    assert cache.set("word", b"b") and cache.append("word", b"c") and cache.prepend("word", b"a")
    assert cache.touch("word", 100)
    same(b"abc", cache.get("word"))


def pymemcache():
    cache = Pymemcache(ADDRESS, default_noreply=False, timeout=PATIENCE)
    if LOGIN:
        assert cache.set("login", "{username} {password}".format(**LOGIN))
    basics(cache, [b"", *BLOBS])
    edits(cache)
    assert cache.version() == b"1.6.45"
    assert cache.stats()[b"cmd_set"] >= len(ITEMS)

    # With its default of noreply, one stray line would shift every later reply.
    cache.default_noreply = True
    cache.set_many(ITEMS)
    cache.add("many:1", b"x")
    cache.replace("absent", b"x")
    cache.touch("absent", 100)
    cache.delete("absent")
    cache.incr("many:1", 1, noreply=True)
    cache.set("large", bytes(2 << 20))
    same(ITEMS, cache.get_many(ITEMS))
    cache.flush_all()
    same({}, cache.get_many(ITEMS))


def pylibmc_text(binary=False):
    behaviors = {"cas": True, "tcp_nodelay": True, "_poll_timeout": PATIENCE * 1000}
    cache = pylibmc.Client([ADDRESS], binary=binary, behaviors=behaviors, **LOGIN)
    basics(cache, [*BLOBS, "text", 42, {"a": [1, None]}])
    edits(cache)
    assert int(cache.get_stats()[0][1]["cmd_set"]) >= len(ITEMS)


def pylibmc_binary():
    pylibmc_text(binary=True)


def python_binary_memcached():
    cache = bmemcached.Client([ADDRESS], socket_timeout=PATIENCE, **LOGIN)
    basics(cache, [*BLOBS, "text", 42, {"a": [1, None]}])
    same([7, 9], [cache.incr("fresh", 2, default=7), cache.incr("fresh", 2, default=7)])
    assert cache.set("key with spaces", "x")
    same({"key with spaces": "x"}, cache.get_multi(["not this one", "key with spaces"]))
    assert cache.stats()[ADDRESS]["version"].startswith(b"1.6.")


def meta_memcache():
    pools = meta.connection_pool_factory_builder(connection_timeout=PATIENCE, recv_timeout=PATIENCE)
    cache = meta.CacheClient.cache_client_from_servers([meta.ServerAddress("127.0.0.1", PORT)], pools)
    for key in ["value", "key with spaces", "clé"]:
        # This client takes seconds to read a large value, from memcached too.
        for value in [*(blob[:10_000] for blob in BLOBS), "text", 42, {"a": [1, None]}]:
            assert cache.set(key, value, ttl=100)
            same(value, cache.get(key))
    same([True, False], [cache.refill("word", "a", 100), cache.refill("word", "x", 100)])
    _, token = cache.get_cas("word")
    same([True, False], [cache.set("word", text, 100, cas_token=token) for text in "bx"])
    same([True, False], [cache.touch("word", 200), cache.touch("absent", 200)])
    same("b", cache.get("word", touch_ttl=300))
    same([True, False], [cache.delete("word"), cache.delete("word")])
    same([7, 9], [cache.delta_initialize_and_get("count", 2, 7, 100) for _ in range(2)])
    same(4, cache.delta_and_get("count", -5))

    for key, value in ITEMS.items():
        cache.set(key, value, ttl=100, no_reply=True)
    found = cache.multi_get([*ITEMS, "absent"])
    same({**ITEMS, "absent": None}, {key.key: value for key, value in found.items()})

    # One reader wins the right to refresh a stale value; the rest are served it.
    assert cache.delete("many:1", stale_policy=meta.StalePolicy(mark_stale_on_deletion_ttl=100))
    same([None, b"value 1"], [cache.get("many:1"), cache.get("many:1")])

    # The lease's winner sees a miss at once; a loser waits for the value.
    policy = meta.LeasePolicy()
    same(None, cache.get_or_lease("page", policy))
    same(
        "built",
        cache.get_or_lease("page", policy, lease_wait_fn=lambda _: cache.set("page", "built", 100)),
    )


def django(backend, timeouts):
    from django.conf import settings

    name = f"django.core.cache.backends.memcached.{backend}"
    settings.configure(CACHES={"default": {"BACKEND": name, "LOCATION": ADDRESS}})
    from django.core.cache import cache

    for value in [*BLOBS, "text", 42, {"a": [1, None]}]:
        cache.set("value", value)
        same(value, cache.get("value"))
    same([True, False], [cache.add("word", "a"), cache.add("word", "x")])
    same(["a", "made"], [cache.get_or_set("word", "x"), cache.get_or_set("lazy", lambda: "made")])
    same([True, False], [cache.touch("word", 100), cache.touch("absent", 100)])
    same([True, False], [cache.delete("word"), cache.delete("word")])
    cache.set("count", 10)
    same([15, 12], [cache.incr("count", 5), cache.decr("count", 3)])
    for timeout, expected in [(None, "x"), (40 * 24 * 3600, "x"), *timeouts]:
        cache.set("timed", "x", timeout)
        same(expected, cache.get("timed"))
    same([], cache.set_many(ITEMS))
    same(ITEMS, cache.get_many(["absent", *ITEMS]))
    cache.delete_many(["many:1", "absent"])
    same(len(ITEMS) - 1, len(cache.get_many(ITEMS)))
    cache.clear()
    same({}, cache.get_many(ITEMS))


def django_pymemcache():
    django("PyMemcacheCache", [(0, None)])


def django_pylibmc():
    # Django turns a timeout of 0 into -1, which pylibmc refuses to send.
    django("PyLibMCCache", [])


globals()[sys.argv[1]]()
print("done")
