// Exercises the npm package `memcached`. Arguments: PORT

import { deepStrictEqual as same, rejects } from "node:assert";
import { log } from "node:console";
import { argv } from "node:process";
import { promisify } from "node:util";

import Memcached from "memcached";

const client = new Memcached(`127.0.0.1:${argv[2]}`, { timeout: 30_000 });
const cache = (method, ...rest) => promisify(client[method]).call(client, ...rest);

for (const value of ["text", 42, { a: [1, null] }, "x".repeat(300_000)]) {
  await cache("set", "value", value, 0);
  same(await cache("get", "value"), value);
}
same(await cache("get", "absent"), undefined);

await cache("add", "word", "a", 0);
await rejects(cache("add", "word", "x", 0));
await cache("append", "word", "b");
const { cas } = await cache("gets", "word");
same([await cache("cas", "word", "c", cas, 0), await cache("cas", "word", "d", cas, 0)], [true, false]);

await cache("set", "count", 1, 0);
same(await cache("incr", "count", 4), 5);
await cache("del", "value");
same(await cache("getMulti", ["word", "value", "count"]), { word: "c", count: 5 });

const [{ version, major, minor, bugfix }] = await cache("version");
same([version, major, minor, bugfix], ["1.6.45", "1", "6", "45"]);
client.end();
log("done");
