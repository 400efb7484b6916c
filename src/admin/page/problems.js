// What is wrong or under way, in words, with what to do about it.

import { make } from "./dom.js";
import { bytes, count, latency, percent, plural, span } from "./format.js";

/**
 * @import { Pool, Server, Status } from "./status.js"
 * @typedef {"bad" | "warn" | "blue" | "good"} Tone Only the first two are problems.
 * @typedef {{ tone: Tone, title: string, details?: string[], advice: string }} Problem
 */

/**
 * Something that may hold for a server. Those of one pool for which it does are told together.
 * @typedef {object} Condition
 * @property {Tone} tone
 * @property {(server: Server) => unknown} holds
 * @property {[string, string]} says Of one server, and of several.
 * @property {(server: Server) => string} detail
 * @property {string} advice
 */

const TONES = ["bad", "warn", "good", "blue"];
const MOST_NAMED = 5;
/** How long something that happened once stays at the top. */
const LATELY_SECONDS = 600;

/** @type {(server: Server) => string} */
const lastAnswer = ({ answered_seconds_ago: ago }) => (ago === null ? "has never answered" : `last answered ${span(ago)} ago`);

/** @type {Condition[]} */
const CONDITIONS = [
  {
    tone: "bad",
    holds: (it) => it.state === "down" && it.drain !== "done",
    says: ["is down", "are down"],
    detail: (it) => `${lastAnswer(it)}${it.owed_keys ? `, and owes ${plural(it.owed_keys, "key")}` : ""}`,
    advice: "Check that memcached runs there and can be reached; the log has the cause. shuntly takes a server back once it answers.",
  },
  {
    tone: "bad",
    holds: (it) => it.state === "failing" && it.recent.error_replies_per_second > 0,
    says: ["refuses requests", "refuse requests"],
    detail: (it) => `says SERVER_ERROR to ${percent(it.recent.error_replies_per_second / it.recent.requests_per_second)} of them`,
    advice: "A full memcached with -M refuses every write: drop that flag, or give it more memory. shuntly watch shows which requests fail.",
  },
  {
    tone: "bad",
    holds: (it) => it.state === "failing" && it.recent.error_replies_per_second === 0,
    says: ["is failing", "are failing"],
    detail: (it) => `has had ${plural(it.errors, "error")}, and ${lastAnswer(it)}`,
    advice: "Requests time out or lose their connection. Check the load on the host, and the network to it.",
  },
  {
    tone: "bad",
    holds: (it) => it.forgotten_seconds_ago !== null && (!it.up || it.forgotten_seconds_ago < LATELY_SECONDS),
    says: ["missed more writes than its log holds", "missed more writes than their logs hold"],
    detail: (it) => `has ${plural(it.forgotten_writes, "forgotten write")}`,
    advice: 'Stale values may be served from there. Restart or flush it, unless rejoin = "flush" does so, and raise missed_writes.',
  },
  {
    tone: "warn",
    holds: (it) => it.state === "slow",
    says: ["is slow", "are slow"],
    detail: ({ recent: { p50_seconds: p50, p99_seconds: p99 } }) =>
      p50 === null
        ? "has answered no request lately, and counts as slow until it answers in time"
        : `has a p50 of ${latency(p50)} and a p99 of ${latency(p99)}`,
    advice: "Look for swapping, a busy host or large hot values. With replicas, the other copies are read first meanwhile.",
  },
  {
    tone: "warn",
    holds: (it) => it.state === "hung_up" && it.drain !== "done",
    says: ["has hung up", "have hung up"],
    detail: (it) => `${lastAnswer(it)}, and has not been asked since`,
    advice: "Check that memcached still runs there, unless it is set to close idle connections. The next request for it will tell.",
  },
  {
    tone: "warn",
    holds: (it) => it.state === "unreached" && it.errors > 0,
    says: ["has never answered", "have never answered"],
    detail: (it) => `has had ${plural(it.errors, "error")}`,
    advice: "Check the address in the config, and any firewall on the way.",
  },
  {
    tone: "blue",
    holds: (it) => it.refill,
    says: ["is being refilled", "are being refilled"],
    detail: (it) => `${it.refill?.state === "on_reads" ? "" : "is "}${refill(it)}`,
    advice: "Wait for the end before you restart another server.",
  },
  {
    tone: "blue",
    holds: (it) => it.drain === "moving",
    says: ["is draining", "are draining"],
    detail: () => "still has items to move",
    advice: "Keep it running until this page says that it can be switched off.",
  },
  {
    tone: "good",
    holds: (it) => it.drain === "done",
    says: ["can be switched off", "can be switched off"],
    detail: () => "has been drained",
    advice: "Take it out of the config first. Until then proxies send it deletes, and log those that it misses.",
  },
];

/**
 * @param {Server} server
 * @returns {string}
 */
export function refill({ refill: it }) {
  if (!it) return "";
  if (it.state === "on_reads") return "fills on reads alone, since keys cannot be listed";
  const done = `${Math.floor(it.percent)}% refilled, ${plural(it.items, "item")}`;
  if (it.state === "waiting") return `${done}, waiting for a source that is down or for other proxies`;
  return it.seconds_left === null ? done : `${done}, about ${span(it.seconds_left)} left`;
}

/**
 * Worst first.
 * @param {Status} status
 * @returns {Problem[]}
 */
export function problems(status) {
  const all = [...status.pools.flatMap(ofPool), ...ofProxy(status).flatMap((it) => it || [])];
  return all.sort((a, b) => TONES.indexOf(a.tone) - TONES.indexOf(b.tone));
}

/**
 * @param {Pool} pool
 * @returns {Problem[]}
 */
function ofPool({ name, servers, store }) {
  if (store) {
    const advice = "It goes on in memory alone. The log has the cause; mend that and restart shuntly.";
    return store.disk?.up === false ? [{ tone: "bad", title: `Pool ${name} has given up its disk`, advice }] : [];
  } else if (servers.length === 0) {
    const advice = "Its requests fail until discovery finds one. Check its discover setting, and the log.";
    return [{ tone: "bad", title: `Pool ${name} has no servers`, advice }];
  }
  return CONDITIONS.flatMap(({ tone, holds, says, detail, advice }) => {
    const found = servers.filter(holds);
    if (found.length === 0) return [];
    const some = found.length === servers.length ? `All ${found.length}` : `${found.length} of the ${servers.length}`;
    const title =
      found.length === 1 ? `${found[0].address} of pool ${name} ${says[0]}` : `${some} servers of pool ${name} ${says[1]}`;
    const line = (/** @type {Server} */ it) => `${found.length === 1 ? (it.name ?? "It") : it.address} ${detail(it)}.`;
    const more = found.length > MOST_NAMED ? [`And ${found.length - MOST_NAMED} more.`] : [];
    return [{ tone, title, details: [...found.slice(0, MOST_NAMED).map(line), ...more], advice }];
  });
}

/**
 * @param {Status} status
 * @returns {(Problem | false)[]}
 */
function ofProxy({ config, fleet, history, buffer_bytes: used, buffer_limit_bytes: limit }) {
  const lapses = fleet.lapses.filter((it) => it.last_seconds_ago < LATELY_SECONDS);
  const [errors, requests] = /** @type {const} */ (["errors_per_second", "requests_per_second"]).map((field) =>
    history.slice(-3).reduce((sum, point) => sum + point[field] / 3, 0),
  );
  return [
    errors > requests / 100 && {
      tone: "bad",
      title: `${percent(errors / requests)} of requests fail, ${count(errors)} a second`,
      advice: "A failed read may reach its client as a miss. If no server is named here, shuntly watch shows the requests.",
    },
    config.error !== null && {
      tone: "bad",
      title: "The config on disk was refused",
      details: [config.error],
      advice: "The last good one is serving. Mend the file before the next restart, which would fail.",
    },
    lapses.length > 0 && {
      tone: "warn",
      title: "Some proxy may serve stale values",
      details: lapses.slice(0, MOST_NAMED).map((it) => `${it.server}, ${span(it.last_seconds_ago)} ago: ${it.meaning}.`),
      advice: "If stale values matter, flush the server, but not while it has the only copy of its keys, as during a refill. The manual's page on monitoring has each cause.",
    },
    used > 0.9 * limit && {
      tone: "warn",
      title: `Buffers are nearly full, at ${bytes(used)} of ${bytes(limit)}`,
      advice: "Clients wait for room. Look for large values with shuntly top, or raise buffer_memory.",
    },
    config.needs_restart.length > 0 && {
      tone: "warn",
      title: "Some changed settings are not in effect",
      details: [config.needs_restart.join(", ")],
      advice: "Restart shuntly to apply them.",
    },
    config.warnings.length > 0 && {
      tone: "blue",
      title: `The config has ${plural(config.warnings.length, "warning")}`,
      details: config.warnings,
      advice: "shuntly check prints the same.",
    },
  ];
}

/**
 * The state of the whole proxy, in a few words.
 * @param {Status} status
 * @param {Problem[]} found
 * @returns {{ tone: string, text: string }}
 */
export function verdict({ ready, pools }, found) {
  const states = pools.flatMap((pool) => pool.servers).map((server) => server.state);
  const wrong = found.filter(({ tone }) => tone === "bad" || tone === "warn");
  if (!ready) return { tone: "warn", text: "Not ready" };
  if (states.length === 0) return { tone: "bad", text: "No servers" };
  if (states.every((state) => state === "down")) return { tone: "bad", text: "Every server is down" };
  if (wrong.length > 0) return { tone: wrong[0].tone, text: plural(wrong.length, "problem") };
  return states.includes("up") ? { tone: "good", text: "Serving" } : { tone: "plain", text: "Idle" };
}

/**
 * @param {Problem} problem
 * @returns {Element}
 */
export function notice({ tone, title, details, advice }) {
  return make(`div.notice.${tone}`, make("h2", title), details ? make("pre", details.join("\n")) : null, make("p", advice));
}
