// Reads /status every two seconds and draws it.

import { bar, find, make, show } from "./dom.js";
import { explain } from "./explain.js";
import { bytes, count, latency, percent, span } from "./format.js";
import { card } from "./plot.js";
import { Rates } from "./status.js";

/** @import { Disk, Pool, Route, Server, Status } from "./status.js" */

const REFRESH_MS = 2000;
/** Rates need two readings, so the second comes soon. */
const FIRST_REFRESH_MS = 400;
const DEADLINE_MS = 10_000;

/** @type {Record<string, import("./plot.js").Plot>} */
const PLOTS = {
  requests: {
    title: "Requests a second",
    format: count,
    series: [
      { field: "requests_per_second", label: "all", tone: "blue" },
      { field: "errors_per_second", label: "errors", tone: "bad" },
    ],
  },
  hits: {
    title: "Hit ratio",
    format: percent,
    top: 1,
    series: [{ field: "hit_ratio", label: "of reads", tone: "good" }],
  },
  latency: {
    title: "Latency",
    format: latency,
    series: [
      { field: "p50_seconds", label: "p50", tone: "blue" },
      { field: "p99_seconds", label: "p99", tone: "warn" },
    ],
  },
};

/** @param {Rates} [before] */
async function refresh(before) {
  const status = await read();
  const rates = status && new Rates(status.uptime_seconds, before);
  setTimeout(refresh, rates && !before ? FIRST_REFRESH_MS : REFRESH_MS, rates);
  document.body.classList.toggle("stale", !status);
  if (status && rates) draw(status, rates);
  else show("state", make("span.pill.bad", "No answer"));
}

/** @returns {Promise<Status | undefined>} */
async function read() {
  try {
    return await (await fetch("status", { signal: AbortSignal.timeout(DEADLINE_MS) })).json();
  } catch {
    return undefined;
  }
}

/**
 * @param {Status} status
 * @param {Rates} rates
 */
function draw(status, rates) {
  show("state", state(status));
  show("facts", ...facts(status));
  show("notices", ...notices(status.config));
  for (const [id, plot] of Object.entries(PLOTS)) show(id, ...card(plot, status.history));
  show("routes", routes(status, rates));
  show("pools", ...status.pools.map((it) => pool(it, rates)));
  show("fleet", ...fleet(status.fleet));
  show("hot-keys", ...hotKeys(status.hot_keys));
  show("listener", ...status.listeners.map(({ name }) => new Option(name, name)));
  find("listener", HTMLSelectElement).hidden = status.listeners.length < 2;
}

/**
 * @param {Status} status
 * @returns {Element}
 */
function state(status) {
  const servers = status.pools.flatMap((it) => it.servers);
  const down = new Set(servers.filter((it) => !it.up).map((it) => it.address)).size;
  if (!status.ready) return make("span.pill.warn", "Not ready");
  if (down > 0) return make("span.pill.warn", `Serving, ${down} ${down > 1 ? "servers" : "server"} down`);
  return make("span.pill.good", "Serving");
}

/**
 * @param {Status} status
 * @returns {Element[]}
 */
function facts(status) {
  const all = Object.entries({
    version: status.version,
    up: span(status.uptime_seconds),
    zone: status.zone,
    generation: status.config.generation,
    threads: status.threads,
    connections: status.connections,
    buffers: `${bytes(status.buffer_bytes)} of ${bytes(status.buffer_limit_bytes)}`,
  });
  const known = all.filter(([, value]) => value !== null);
  return known.map(([name, value]) => make("div", make("dt", name), make("dd", String(value))));
}

/**
 * @param {Status["config"]} config
 * @returns {Element[]}
 */
function notices({ error, needs_restart, warnings }) {
  const all = [
    ["bad", "The config on disk was refused; the last good one is serving.", error ?? ""],
    ["warn", "These settings take effect at the next restart.", needs_restart.join(", ")],
    ["warn", "The config has warnings.", warnings.join("\n")],
  ];
  const present = all.filter(([, , text]) => text);
  return present.map(([tone, title, text]) => make(`div.notice.${tone}`, make("strong", title), make("pre", text)));
}

/**
 * @param {Status} status
 * @param {Rates} rates
 * @returns {Element}
 */
function routes({ routes: root, config }, rates) {
  // A reload may give a route's id to another.
  const rateOf = (/** @type {Route} */ route) => rates.of(`route ${config.generation} ${route.id}`, route.requests);
  const seen = new Set();
  /** @type {(route: Route) => Element} */
  const item = (route) => {
    const [rate, repeated] = [rateOf(route), route.children.length > 0 && seen.has(route.id)];
    seen.add(route.id);
    const name = make(
      "span",
      route.branch && make("code.branch", route.branch),
      route.route,
      repeated && make("small", "as above"),
    );
    const row = make("div.row", name, bar((rate ?? 0) / (rateOf(root) ?? 0)), make("span", count(rate)));
    return make("li", row, !repeated && make("ul", ...route.children.map(item)));
  };
  return make("ul", item(root));
}

/**
 * @param {Disk} disk
 * @returns {Element}
 */
function disk({ up, items, bytes: used, limit_bytes: limit }) {
  if (!up) return make("p", make("span.pill.bad", "disk given up"));
  if (limit === null) return make("p.quiet", "Its items are saved when it stops.");
  return make("div.store", `${count(items)} of them on disk · ${bytes(used)} of ${bytes(limit)}`, bar(used / limit));
}

/**
 * @param {Pool} pool
 * @param {Rates} rates
 * @returns {Element}
 */
function pool({ name, replicas, warming, home, requests, servers, store }, rates) {
  const total = Object.values(requests).reduce((sum, it) => sum + it, 0);
  const [hits, misses] = ["hit", "miss"].map((result) => rates.of(`${result} ${name}`, requests[result]) ?? 0);
  const rate = rates.of(`pool ${name}`, total);
  const ratio = hits + misses > 0 ? ` · ${percent(hits / (hits + misses))} hits` : "";
  const title = make(
    "h2",
    `Pool ${name}`,
    store && make("small", "embedded"),
    replicas > 1 && make("small", `${replicas} replicas`),
    warming && make("span.pill.blue", "warming"),
    home !== "own" && make("span.pill.blue", home === "waiting" ? "waiting for the fleet" : "a member is away"),
    make("small", total > 0 && `${count(rate)} requests/s${ratio}`),
  );
  if (store) {
    const evictions = count(rates.of(`evictions ${name}`, store.evictions));
    const held = `${count(store.items)} items · ${bytes(store.bytes)} of ${bytes(store.limit_bytes)}`;
    const use = make("div.store", `${held} · ${evictions} evictions/s`, bar(store.bytes / store.limit_bytes));
    return make("section", title, use, store.disk && disk(store.disk));
  }
  if (servers.length === 0) return make("section", title, make("p.quiet", "No server has been discovered yet."));
  const head = ["Server", "State", "Requests/s", "Errors", "Owed keys"].map((it) => make("th", it));
  const downFirst = [...servers].sort((a, b) => Number(a.up) - Number(b.up));
  return make("section", title, make("table", make("tr", ...head), ...downFirst.map((it) => server(it, rates))));
}

/**
 * @param {Server} server
 * @param {Rates} rates
 * @returns {Element}
 */
function server({ address, name, zone, up, requests, errors, owed_keys }, rates) {
  return make(
    "tr",
    make("td", make("code", address), name && make("small", name), zone && make("small", `zone ${zone}`)),
    make("td", up ? make("span.pill.good", "up") : make("span.pill.bad", "down")),
    make("td", count(rates.of(`server ${address}`, requests))),
    make(rates.of(`errors ${address}`, errors) ? "td.bad" : "td", count(errors)),
    make(owed_keys ? "td.bad" : "td", count(owed_keys)),
  );
}

/**
 * @param {Status["fleet"]} fleet
 * @returns {Element[]}
 */
function fleet({ notices: open, lapses }) {
  /** @type {(tone: string, label: string, address: string, text: string) => Element} */
  const line = (tone, label, address, text) =>
    make("p", make(`span.pill.${tone}`, label), " ", make("code", address), ` ${text}`);
  const lines = [
    ...open.map((it) => line("warn", "notice", it.server, `has had undelivered writes for ${span(it.age_seconds)}.`)),
    ...lapses.map(({ server: address, meaning, count: times, last_seconds_ago: ago }) =>
      line("bad", "lapse", address, `${span(ago)} ago${times > 1 ? `, ${count(times)} times` : ""}: ${meaning}.`),
    ),
  ];
  return lines.length > 0 ? lines : [make("p.quiet", "No open notice, and no lapse.")];
}

/**
 * @param {Status["hot_keys"]} keys
 * @returns {Element[]}
 */
function hotKeys(keys) {
  if (!keys) return [make("p.quiet", "Switched off by ", make("code", "hot_keys = false"), ".")];
  if (keys.length === 0) return [make("p.quiet", "No key stands out.")];
  return keys.map(({ key, requests_per_second: rate }) =>
    make("div.row", make("button.key", key), bar(rate / keys[0].requests_per_second), make("span", count(rate))),
  );
}

find("hot-keys", HTMLElement).addEventListener("click", ({ target }) => {
  if (target instanceof HTMLButtonElement) explain(target.textContent);
});
refresh();
