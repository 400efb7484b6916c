"""Stores and reads over TLS with pymemcache. Arguments: PORT CA [CERT KEY]"""

import os
import ssl
import sys

from pymemcache.client.base import Client

context = ssl.create_default_context(cafile=sys.argv[2])
if sys.argv[3:]:
    context.load_cert_chain(*sys.argv[3:])
cache = Client(("127.0.0.1", int(sys.argv[1])), tls_context=context, default_noreply=False, timeout=30)

# From many values in one TLS record to one value in many.
for size, count in [(10, 2000), (20_000, 50), (900_000, 3)]:
    items = {f"key:{number}": os.urandom(size) for number in range(count)}
    assert cache.set_many(items) == []
    assert cache.get_many(items) == items
print("done")
